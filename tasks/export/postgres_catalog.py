"""Identification of the relations that nightrec created in an export's PostgreSQL schema."""

import re
from typing import Any, NamedTuple

from nightrec.tasks.export.tables import TABLE_NAME_PATTERN

# The only marker of a table that nightrec created, so its text must never change.
OWNER_COMMENT = "Created by nightrec, which drops it after the next export."
RELEASE_VIEW = "release"

_TABLE_NAME = re.compile(rf"_(?P<generation>[0-9a-f]{{8}})_(?P<view>{TABLE_NAME_PATTERN}|release)")
_DATE_STAMP = re.compile(r"(19|20)\d{6}")
_RELEASE_COLUMNS = ["release text", "as_of date", "exported timestamptz"]
_LIST_COLUMNS = {"item_id text C", "rank int4", "score float4", "source text C"}
_RELATIONS_QUERY = """
SELECT c.relname::text, c.relkind = 'r', coalesce(obj_description(c.oid, 'pg_class'), ''),
    ARRAY(
        SELECT concat_ws(' ', attname, typname, nullif(collname, 'default'))
        FROM pg_attribute
        JOIN pg_type t ON t.oid = atttypid
        LEFT JOIN pg_collation l ON l.oid = attcollation
        WHERE attrelid = c.oid AND attnum > 0
        ORDER BY attnum
    ),
    ARRAY(
        SELECT DISTINCT s.relname::text
        FROM pg_rewrite r
        JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
        JOIN pg_class s ON d.refclassid = 'pg_class'::regclass AND d.refobjid = s.oid
        WHERE c.relkind = 'v' AND r.ev_class = c.oid AND s.oid <> c.oid
            AND s.relnamespace = c.relnamespace
    )
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = $1
"""


class Relation(NamedTuple):
    """A table, view or other entry of `pg_class`."""

    name: str
    is_table: bool
    comment: str
    columns: list[str]  # Each as its name, its type and any explicit collation.
    source_names: list[str]  # A view's source relations within the schema.


def format_table_name(generation: str, view_name: str) -> str:
    """Return the name of the table that backs `view_name` in the export `generation`."""
    return f"_{generation}_{view_name}"


class Catalog:
    """A snapshot of a schema's relations.

    Attributes:
        relations: Every relation, by name.
        managed_tables: Maps each table that has OWNER_COMMENT to the table's target view.
        managed_views: Maps each target view to its managed table, if the view selects from it.
    """

    def __init__(self, cursor: Any, schema: str) -> None:
        rows = cursor.execute(_RELATIONS_QUERY, (schema,)).fetchall()
        self.relations = {row[0]: Relation(*row) for row in rows}
        self.managed_tables = {
            relation.name: match["view"]
            for relation in self.relations.values()
            if relation.comment == OWNER_COMMENT and (match := _TABLE_NAME.fullmatch(relation.name))
        }
        self.managed_views = {
            view: table
            for table, view in self.managed_tables.items()
            if self._is_source_table_of_view(table, view)
        }

    def list_unused_tables(self) -> list[str]:
        """Return the sorted `managed_tables` that no view in `managed_views` selects from."""
        return sorted(self.managed_tables.keys() - self.managed_views.values())

    def list_legacy_tables(self) -> list[str]:
        """Return the tables that version 0.2.0 created, which lack `OWNER_COMMENT`.

        Legacy tables are identified by name and columns, only until an export has succeeded.
        """
        if self.managed_tables:
            return []
        return [name for name, table in self.relations.items() if self._is_legacy_table(table)]

    def _is_legacy_table(self, table: Relation) -> bool:
        match = _TABLE_NAME.fullmatch(table.name)
        if not match or not table.is_table or table.comment:
            return False
        # An unmanaged table with a date prefix (_20260101_recommendations) can have these columns.
        release_table = format_table_name(match["generation"], RELEASE_VIEW)
        is_live = self._is_source_table_of_view(release_table, RELEASE_VIEW)
        if _DATE_STAMP.fullmatch(match["generation"]) and not is_live:
            return False
        if match["view"] == RELEASE_VIEW:
            return table.columns == _RELEASE_COLUMNS
        return _LIST_COLUMNS <= set(table.columns)

    def _is_source_table_of_view(self, table_name: str, view_name: str) -> bool:
        view = self.relations.get(view_name)
        return view is not None and view.source_names == [table_name]
