"""Sampling of an unknown file's tables."""

import contextlib
import itertools
import re
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.config_inference import column_names
from nightrec.tasks.config_inference.json_paths import find_json_paths
from nightrec.tasks.config_inference.role_assignment import RoleAssignment
from nightrec.tasks.config_inference.roles import infer_roles
from nightrec.tasks.readers import delimited
from nightrec.tasks.readers.chunks import ROW, ColumnSelection
from nightrec.tasks.readers.containers import ContainerPart, iterate_parts
from nightrec.tasks.readers.json_files import detect_json_reader
from nightrec.tasks.readers.reader import is_parquet, read_chunks, translate_read_errors
from nightrec.tasks.readers.sources import Source
from nightrec.tasks.readers.text import read_text_blocks

_MAX_SAMPLE_ROWS = 20_000
# Rows are sampled in runs, so that the lines of one order stay together.
_SAMPLE_RUN_ROWS = 200
_MAX_PART_COUNT = 24
_HEADER_SEARCH_LINES = 30
_MAX_DELIMITED_LINE_LENGTH = 5000
_MAX_SPACED_LINE_LENGTH = 500
_MAX_COLUMN_NAME_LENGTH = 40


@dataclass(frozen=True, eq=False)
class TableSample:
    """Rows sampled from one table.

    Attributes:
        source: The file.
        part: The sheet or archive member within `source`, or "".
        rows: The sample, with a column for each field inside a JSON cell.
        columns: The generated column names if the file has no header, otherwise None.
        fixed_roles: Column names by role, which apply if the table has these columns.
    """

    source: Source
    part: str
    rows: pl.DataFrame
    columns: list[str] | None
    fixed_roles: dict[str, str]

    @cached_property
    def role_assignment(self) -> RoleAssignment:
        """The inferred role assignment of the columns, assuming that the table is a log."""
        names_by_normalized_name = {normalize_column_name(name): name for name in self.rows.columns}
        fixed_roles = {
            role: names_by_normalized_name[normalize_column_name(name)]
            for role, name in self.fixed_roles.items()
            if normalize_column_name(name) in names_by_normalized_name
        }
        return infer_roles(self.rows, self.columns is None, fixed_roles)

    @property
    def roles(self) -> dict[str, str]:
        """The inferred column name of each role."""
        return self.role_assignment.roles

    @property
    def file_name(self) -> str:
        """The base name of `part` if non-empty, otherwise of the source file."""
        return (self.part or self.source.name).rpartition("/")[2]

    def get_values(self, role: str) -> pl.Series:
        """Return the text of the column that has `role`, or nulls if `role` is unassigned."""
        if column := self.role_assignment.get_column(role):
            return column.text.alias(role)
        any_column = next(iter(self.role_assignment.columns.values()))
        return any_column.text.clear(len(any_column.text)).alias(role)


def sample_table(
    source: Source, options: SourceConfig, fixed_roles: dict[str, str] | None = None
) -> list[TableSample]:
    """Return a sample of each non-empty table in `source`, such as a sheet or archive member."""
    samples = []
    with (
        source.restrict(None, limit=_MAX_SAMPLE_ROWS).open_local_copy() as path,
        translate_read_errors(source.name),
    ):
        for part in itertools.islice(iterate_parts(source.name, path, options), _MAX_PART_COUNT):
            names, generated_names = _detect_header(part)
            rows = _read_sample(source, part, names, generated_names)
            if json_paths := find_json_paths(rows):
                rows = _read_sample(source, part, [*names, *json_paths], generated_names)
            if rows.height and rows.width:
                sample = TableSample(source, part.label, rows, generated_names, fixed_roles or {})
                samples.append(sample)
    return samples


def _detect_header(part: ContainerPart) -> tuple[list[str], list[str] | None]:
    """Return the column names to read from `part`, and generated names for a headerless `part`."""
    name, path, options, _ = part
    if is_parquet(path) or detect_json_reader(name, path, options):
        return [], None
    lines = delimited.sample_lines(next(read_text_blocks(name, path, options), ""))
    known_names = _find_header_names(lines[:_HEADER_SEARCH_LINES])
    layout = delimited.find_layout(lines, options, ColumnSelection(known_names))
    # A single match may be a value, such as the genre Action.
    has_header = sum(name.strip() in map(str.strip, known_names) for name in layout.names) > 1
    if not has_header:
        layout = delimited.find_layout(lines, options, ColumnSelection([]))
    header = [name.strip() for name in layout.names if name.strip()]
    if has_header or not any(re.search(r"^\d|\d$", name) for name in header):
        return [name for name in header if header.count(name) == 1], None
    generated_names = [f"column{index + 1}" for index in range(len(layout.names))]
    return generated_names, generated_names


def _find_header_names(lines: list[str]) -> list[str]:
    """Return the cells of `lines` that resemble column names, splitting on common separators."""
    cells = set()
    for line in lines:
        cells.update(re.split(r'[\t;,|\x01"]|::|  ', line[:_MAX_DELIMITED_LINE_LENGTH]))
        # In a delimited line, a space is part of a name such as `Google Product Category`.
        if not re.search(r"[\t;,|]", line):
            cells.update(line[:_MAX_SPACED_LINE_LENGTH].split())
    return [
        cell
        for cell in cells
        if len(cell) < _MAX_COLUMN_NAME_LENGTH
        and cell.strip()[:1].isalpha()
        and not re.search(r"[\t;,|\d]", cell)
        and column_names.is_header_name(cell)
    ]


def _read_sample(
    source: Source, part: ContainerPart, names: list[str], generated_names: list[str] | None
) -> pl.DataFrame:
    """Sample rows from the first chunk of `part`. A non-tabular `part` yields no rows."""
    options = part.options.model_copy(update={"columns": generated_names})
    with contextlib.closing(read_chunks(source, part.path, options, names, others=True)) as chunks:
        if not (parse_chunk := next(chunks, None)):
            return pl.DataFrame()
        chunk = parse_chunk()
    if chunk.rejected_rows.height > chunk.rows.height:
        return pl.DataFrame()
    rows = chunk.rows.drop(ROW)
    for name, value in source.get_partition_values().items():
        if name not in rows:
            rows = rows.with_columns(pl.lit(value).alias(name))
    run_step = rows.height // _MAX_SAMPLE_ROWS + 1
    return rows.filter(pl.int_range(pl.len()) // _SAMPLE_RUN_ROWS % run_step == 0)
