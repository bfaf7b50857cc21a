"""The check of the current item or user table against its last valid snapshot."""

import polars as pl

from nightrec.recmodels.data.attribute_tables import parse_availability
from nightrec.schemas.checks import Check, CheckKind
from nightrec.schemas.config import ItemsConfig
from nightrec.schemas.errors import MissingColumnError
from nightrec.tasks.data_checks.alarms import Finding
from nightrec.tasks.ingest.snapshots import Snapshots, get_named_columns

# A smaller count can drop by any fraction by chance.
MIN_REFERENCE_COUNT = 10
# A column fails the check when the fraction of values that do not fit its type passes this.
_MAX_UNFIT_FRACTION = 0.5


def select_reference_key(snapshots: Snapshots, current_key: str, last_valid_key: str | None) -> str:
    """Return the key of the snapshot that `current_key` is compared with.

    The result is `last_valid_key`. If `last_valid_key` is None or later than `current_key`, as in a
    backfill, the result is the key that precedes `current_key`.
    """
    earlier_keys = [key for key in snapshots.keys if key < current_key]
    if last_valid_key and last_valid_key in (*earlier_keys, current_key):
        return last_valid_key
    return max(earlier_keys, default=current_key)


def check_table(
    snapshots: Snapshots,
    current_key: str,
    reference_key: str,
    recent_ids: pl.Series,
    max_loss: float,
) -> list[Finding]:
    """Check that no count dropped by over `max_loss` from `reference_key` to `current_key`.

    `max_loss` is a fraction of the count in the reference snapshot. `recent_ids` has the user or
    item id of each event of the log's last 24 hours. The check also fails if most values of a
    column have stopped fitting its type.

    Returns:
        One finding, or no finding if a snapshot lacks a column that the config now references.
    """
    table = snapshots.table

    def count_values(rows: pl.DataFrame) -> dict[str, int]:
        counts = {"rows": rows.height}
        counts["of the newest events' ids"] = int(recent_ids.is_in(rows[table.id].implode()).sum())
        counts |= {
            f"values of `{name}`": rows[name].count() for name in get_named_columns(table)[1:]
        }
        if isinstance(table, ItemsConfig) and table.available:
            counts.pop(f"values of `{table.available}`", None)
            counts["available items"] = int(parse_availability(rows[table.available]).sum())
        return counts

    try:
        current = count_values(snapshots.read_rows(current_key))
        reference = count_values(snapshots.read_rows(reference_key))
    except MissingColumnError:
        return []
    losses = [
        f"{current[label]:,} {label}, where it had {count:,}"
        for label, count in reference.items()
        if count >= MIN_REFERENCE_COUNT and current[label] < (1 - max_loss) * count
    ]
    unfit_columns = _find_newly_unfit_columns(snapshots, current_key, reference_key)
    if losses:
        description = f"{'; '.join(losses)}. Check whether it was written completely."
    elif unfit_columns:
        description = (
            f"{'; '.join(unfit_columns)}. Correct the values, or declare another type in "
            f"{snapshots.table_name}.types."
        )
    else:
        description = f"{current['rows']:,} rows, and had {reference['rows']:,}."
    check = Check.create(
        CheckKind.TABLE,
        snapshots.table_name,
        name=f"{snapshots.table_name} table",
        passed=not losses and not unfit_columns,
        detail=f"The table at {table.display_name} has {description}",
        numbers={"rows": current["rows"], "before": reference["rows"]},
    )
    return [Finding(check)]


def _find_newly_unfit_columns(
    snapshots: Snapshots, current_key: str, reference_key: str
) -> list[str]:
    """Describe each column whose values mostly do not fit in `current_key`, but did before."""

    def describe_columns(key: str) -> dict[str, str]:
        return {
            name: f"{unfit_count:,} of {value_count:,} values of `{name}` that do not fit its type"
            for name, (unfit_count, value_count) in snapshots.count_unfit_values(key).items()
            if unfit_count > _MAX_UNFIT_FRACTION * value_count
        }

    if current_key == reference_key or not (current := describe_columns(current_key)):
        return []
    reference = describe_columns(reference_key)
    return [description for name, description in current.items() if name not in reference]
