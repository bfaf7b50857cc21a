"""The `types` and `static` that `init` proposes for an item or user table."""

import contextlib
from typing import Any

from nightrec.recmodels.data.attribute_tables import select_feature_columns
from nightrec.schemas import DataError
from nightrec.schemas.column_types import is_exact_as_number
from nightrec.schemas.config import ItemsConfig, TableConfig
from nightrec.schemas.table_types import StoredTypes
from nightrec.tasks.config_inference.static_columns import propose_static_columns
from nightrec.tasks.ingest.snapshots import read_table
from nightrec.tasks.readers.source_discovery import list_sources


def propose_declarations(table_name: str, section: dict[str, Any]) -> dict[str, Any]:
    """Infer `types` and `static` for the table `items` or `users`, which `section` describes.

    Free text that no ranker reads is omitted. So is text that mixes words with numbers, since
    declaring it would allow a rule to order it alphabetically. A declared type is never widened, so
    integers that are exact as numbers get the type `number`: a price of 20 may later be 19.99.
    """
    if not section:
        return {}
    table = ItemsConfig(**section) if table_name == "items" else TableConfig(**section)
    if table.attributes == ():  # Such as the log itself, which may be large.
        return {}
    with contextlib.suppress(DataError):  # The first ingest reports what is wrong with the table.
        rows, _ = read_table(table, list_sources(table))
        types = StoredTypes().resolve_types(table_name, table, rows)
        feature_names = select_feature_columns(rows, table, types)
        type_names = {
            name: "number"
            if column_type.name == "integer" and is_exact_as_number(column_type, rows[name])
            else column_type.name
            for name, column_type in types.items()
            if column_type.name != "text" or (name in feature_names and column_type.is_orderable)
        }
        # A category is static without a declaration.
        other_names = [name for name in feature_names if name != section.get("category")]
        return {"types": type_names, "static": propose_static_columns(table_name, other_names)}
    return {}
