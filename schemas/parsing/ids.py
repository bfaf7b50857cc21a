"""Normalization of user and item ids, and detection of ids that an export has altered."""

import polars as pl

from nightrec.schemas.errors import DataError

# Exporters' tokens for a missing value. NA, Nan and Nil are omitted, since they can be real ids.
NULL_TOKENS = (
    *("", "-", "\\N", "NULL", "Null", "null"),
    *("(null)", "(NULL)", "<null>", "<NULL>", "nil", "<nil>"),
    *("NaN", "nan", "NAN", "<NA>", "N/A", "n/a", "#N/A", "#REF!", "#VALUE!", "#NAME?"),
    *("None", "none", "NONE", "(none)", "(not set)", "(blank)"),
    *("undefined", "UNDEFINED", "[object Object]", "00000000-0000-0000-0000-000000000000"),
)
_INTEGER_AS_FLOAT = r"^(-?[0-9]+)\.0+$"
_UUID = r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
# Rounding to 15 digits is inferred from this many leading rows, if they have enough long ids.
_ROUNDING_SAMPLE_SIZE = 200
_MIN_LONG_ID_COUNT = 4


def normalize_ids(
    text: pl.Series, join_spellings: bool = False, extra_null_tokens: tuple[str, ...] = ()
) -> pl.Series:
    """Strip surrounding whitespace from ids, and replace `NULL_TOKENS` by null.

    Args:
        text: The ids, as strings.
        join_spellings: Whether to also convert `17.0` to `17`, and UUIDs to lower case.
        extra_null_tokens: Further values to replace by null.
    """
    ids = text.str.strip_chars()
    if join_spellings:
        ids = _canonicalize_id_format(ids)
    is_null_token = ids.is_in([*NULL_TOKENS, *extra_null_tokens])
    if not is_null_token.any():
        return ids
    return ids.set(is_null_token.fill_null(False), None)


def count_id_format_duplicates(ids: pl.Series) -> int:
    """Return the number of distinct `ids` that `logs.join_spellings` would merge into others."""
    distinct_ids = ids.drop_nulls().unique()
    return len(distinct_ids) - _canonicalize_id_format(distinct_ids).n_unique()


def require_consistent_id_format(side: str, ids: pl.Series) -> None:
    """Check that no id of `side`, `"user"` or `"item"`, occurs in two formats in `ids`.

    Raises:
        DataError: If an id has two formats. The message omits ids, which may be personal data.
    """
    if duplicate_count := count_id_format_duplicates(ids):
        raise DataError(
            f"{duplicate_count:,} {side} ids occur in two spellings, such as 17 and 17.0, or a "
            "UUID in upper and in lower case.",
            hint="Correct the export, or set logs.join_spellings = true to merge them; the lists "
            "then have 17, and lower case.",
        )


def find_rounded_ids(ids: pl.Series, concatenated_ids: pl.Series) -> pl.Series | None:
    """Find the ids that a spreadsheet wrote in scientific notation or rounded to 15 digits.

    Args:
        ids: The ids, as strings.
        concatenated_ids: `ids.str.join()`, which the caller shares between several searches.

    Returns:
        A Boolean mask, or None if the column shows no sign of rounding.
    """
    sample = ids.head(_ROUNDING_SAMPLE_SIZE)
    long_ids = sample.filter(sample.str.contains(r"^[1-9][0-9]{15,}$")).unique()
    if len(long_ids) >= _MIN_LONG_ID_COUNT and long_ids.str.contains(r"^[0-9]{15}0+$").all():
        return ids.str.contains(r"^[1-9][0-9]{14}0+$")
    if concatenated_ids.str.contains("+", literal=True).any():
        return ids.str.contains(r"^[1-9]([.,][0-9]+)?[eE]\+[0-9]{2}$")
    return None


def _canonicalize_id_format(ids: pl.Series) -> pl.Series:
    ids = ids.str.replace(_INTEGER_AS_FLOAT, "$1")
    is_uuid = ids.str.contains(_UUID).fill_null(False)
    return ids.str.to_lowercase().zip_with(is_uuid, ids)
