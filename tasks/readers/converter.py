"""A program that converts a workbook to CSV files, or an Avro, ORC or Arrow file to Parquet.

python converter.py FORMAT INPUT_PATH OUTPUT_DIRECTORY MAX_BYTES MAX_COLUMNS

The program runs as a subprocess under resource limits, because the libraries allocate any size that
a file declares, and can abort the process on a corrupt file. The program names each output file by
its index, and prints a JSON description of the sheets of a workbook.
"""

import contextlib
import errno
import json
import resource
import sys
from collections.abc import Iterable
from pathlib import Path

lazy import fastexcel
lazy import polars as pl
lazy import pyarrow as pa
lazy from pyarrow import csv, orc, parquet

WORKBOOK = "workbook"
AVRO = "Avro"
ORC = "ORC"
ARROW_FILE = "Feather"
ARROW_STREAM = "Arrow stream"
EXIT_UNREADABLE = 3
EXIT_TOO_LARGE = 4
EXIT_TOO_WIDE = 5
# The limits are these base amounts, plus an amount proportional to MAX_BYTES.
_BASE_MEMORY_BYTES = 1 << 30
_BASE_CPU_SECONDS = 20
_BYTES_PER_CPU_SECOND = 20_000_000
_MAX_DECODED_BYTES_PER_OUTPUT_BYTE = 10


def convert_workbook(path: Path, output_directory: Path) -> list[dict[str, object]]:
    """Write each visible sheet of `path` as CSV, and return metadata of all non-empty sheets."""
    sheets: list[dict[str, object]] = []
    workbook = fastexcel.read_excel(path.read_bytes())
    for name in workbook.sheet_names:
        sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        if not sheet.width:
            continue
        is_visible = sheet.visible == "visible"
        if is_visible:
            options = csv.WriteOptions(include_header=False)
            csv.write_csv(sheet.to_arrow(), output_directory / str(len(sheets)), options)
        sheets.append({"name": name, "is_visible": is_visible, "row_count": sheet.height})
    return sheets


def convert_to_parquet(
    file_format: str, path: Path, output_directory: Path, max_bytes: int, max_columns: int
) -> None:
    """Write the table in `path` as Parquet, without the columns that Parquet has no type for."""
    schema, batches = _open_batches(file_format, path)
    if len(schema) > max_columns:
        sys.exit(EXIT_TOO_WIDE)
    indices = [index for index, field in enumerate(schema) if _is_parquet_type(field)]
    output_schema = pa.schema(schema.field(index) for index in indices)
    decoded_bytes = 0
    with parquet.ParquetWriter(output_directory / "0", output_schema) as writer:
        for batch in batches:
            batch.validate(full=True)
            decoded_bytes += batch.nbytes + batch.num_rows
            if decoded_bytes > _MAX_DECODED_BYTES_PER_OUTPUT_BYTE * max_bytes:
                sys.exit(EXIT_TOO_LARGE)
            writer.write_batch(batch.select(indices))


def _open_batches(file_format: str, path: Path) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    if file_format == AVRO:
        table = pl.read_avro(path).to_arrow()
        return table.schema, table.to_batches()
    if file_format == ORC:
        orc_file = orc.ORCFile(path)
        return orc_file.schema, orc_file.iter_batches()
    if file_format == ARROW_STREAM:
        stream = pa.ipc.open_stream(path)
        return stream.schema, stream
    reader = pa.ipc.open_file(path)
    return reader.schema, map(reader.get_batch, range(reader.num_record_batches))


def _is_parquet_type(field: pa.Field) -> bool:
    try:
        parquet.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
    except pa.ArrowNotImplementedError:
        return False
    return True


def _set_resource_limits(max_bytes: int) -> None:
    limits = {
        resource.RLIMIT_DATA: _BASE_MEMORY_BYTES + max_bytes // 2,
        resource.RLIMIT_CPU: _BASE_CPU_SECONDS + max_bytes // _BYTES_PER_CPU_SECOND,
        resource.RLIMIT_FSIZE: max_bytes,
        resource.RLIMIT_CORE: 0,
    }
    for resource_id, limit in limits.items():
        with contextlib.suppress(ValueError):  # A lower limit is already in force.
            resource.setrlimit(resource_id, (limit, limit))


def _run_conversion(
    file_format: str, path: str, output_directory: str, max_bytes: str, max_columns: str
) -> None:
    _set_resource_limits(int(max_bytes))
    paths = (Path(path), Path(output_directory))
    try:
        if file_format == WORKBOOK:
            print(json.dumps(convert_workbook(*paths)))
        else:
            convert_to_parquet(file_format, *paths, int(max_bytes), int(max_columns))
    except MemoryError:
        sys.exit(EXIT_TOO_LARGE)
    except Exception as error:
        is_output_too_large = isinstance(error, OSError) and error.errno == errno.EFBIG
        sys.exit(EXIT_TOO_LARGE if is_output_too_large else EXIT_UNREADABLE)


if __name__ == "__main__":
    _run_conversion(*sys.argv[1:])
