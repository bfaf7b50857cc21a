"""Extraction of archive members, workbook sheets and converted tables to local files."""

import fnmatch
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nightrec.schemas import DataError
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.readers import converter
from nightrec.tasks.readers.chunks import (
    MAX_COLUMNS,
    MAX_NAMES_IN_MESSAGE,
    create_column_limit_error,
)
from nightrec.tasks.readers.sources import NON_DATA_PATH
from nightrec.tasks.readers.text import compute_expansion_limit, create_expansion_error
from nightrec.tasks.store.temp_directories import TempDirectory

_MAX_ARCHIVE_MEMBERS = 10_000
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)
_ARCHIVE = "archive"
_FORMATS_BY_SIGNATURE = {
    rb"PK\x03\x04": _ARCHIVE,
    rb"\xd0\xcf\x11\xe0": converter.WORKBOOK,
    rb"Obj\x01": converter.AVRO,
    # A text file can also start with these letters, but has no such control character.
    rb"ORC.*[\x00\x02-\x08\x0e-\x19]": converter.ORC,
    rb"ARROW1\x00": converter.ARROW_FILE,
    rb"\xff\xff\xff\xff": converter.ARROW_STREAM,
}
_SIGNATURE_BYTES = 256
# The converter's memory limit would count allocator arenas and thread stacks.
_CONVERTER_ENVIRONMENT = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
}
# A zip archive with one of these members is an Office or OpenDocument file.
_WORKBOOK_MEMBER_NAMES = {"[Content_Types].xml", "mimetype"}
_SHEET_CSV_OPTIONS = {"separator": ",", "quote": '"', "encoding": "utf-8"}
_ZIP_ENCRYPTED_FLAG = 1
_COPY_BUFFER_BYTES = 1 << 20


class ContainerPart(NamedTuple):
    """A local file that contains one table.

    Attributes:
        name: The name to use in errors.
        path: The file, which may be temporary.
        options: The options to read `path` with.
        label: The name of the member or the sheet, or "" if the source has no parts.
    """

    name: str
    path: Path
    options: SourceConfig
    label: str = ""


class Sheet(ContainerPart):
    """A sheet of a workbook, written as CSV."""


# Called with the line count of a part that is not read.
SkipCallback = Callable[[int], None]


def iterate_parts(
    name: str, path: Path, options: SourceConfig, on_skip: SkipCallback | None = None
) -> Iterator[ContainerPart]:
    """Yield the parts of `path` that match `options.part`, each valid until the next iteration.

    Args:
        name: The source's name.
        path: The local file. A file that needs no extraction or conversion is the only part.
        options: The config's settings for the source.
        on_skip: Called with the row count of each hidden sheet.

    Raises:
        DataError: If the file is corrupt or encrypted, exceeds a limit, or has no matching part.
    """
    file_format = _detect_format(path)
    if not file_format:
        yield ContainerPart(name, path, options)
        return
    with TempDirectory() as directory_name:
        directory = Path(directory_name)
        if file_format == _ARCHIVE:
            yield from _extract_members(name, path, directory, options, on_skip)
        elif file_format == converter.WORKBOOK:
            yield from _extract_sheets(name, path, directory, options, on_skip)
        else:
            _convert_to_parquet(name, path, directory, file_format)
            yield ContainerPart(name, directory / "0", options)


def _detect_format(path: Path) -> str | None:
    """Return the format of `path` if extraction or conversion is required, otherwise None."""
    with path.open("rb") as file:
        first_bytes = file.read(_SIGNATURE_BYTES)
    for signature, file_format in _FORMATS_BY_SIGNATURE.items():
        if not re.match(signature, first_bytes, re.DOTALL):
            continue
        if file_format == _ARCHIVE:
            with zipfile.ZipFile(path) as archive:
                if _WORKBOOK_MEMBER_NAMES.intersection(archive.namelist()):
                    return converter.WORKBOOK
        return file_format
    return None


def _extract_members(
    name: str, path: Path, directory: Path, options: SourceConfig, on_skip: SkipCallback | None
) -> Iterator[ContainerPart]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if len(members) > _MAX_ARCHIVE_MEMBERS:
            raise DataError(
                f"{name} holds over {_MAX_ARCHIVE_MEMBERS:,} files.", hint="Extract it."
            )
        if any(member.flag_bits & _ZIP_ENCRYPTED_FLAG for member in members):
            raise DataError(f"{name} is encrypted.", hint="Extract it.")
        members_by_name = {
            member.filename: member
            for member in members
            if not member.is_dir() and not NON_DATA_PATH.search(member.filename)
        }
        selected_labels = _select_labels(name, sorted(members_by_name), options.part)
        # zipfile reads no more of a member than its stated size.
        extracted_bytes = sum(members_by_name[label].file_size for label in selected_labels)
        if extracted_bytes > compute_expansion_limit(path.stat().st_size):
            raise create_expansion_error(name)
        for label in selected_labels:
            member_path = directory / "part"
            with archive.open(members_by_name[label]) as member, member_path.open("wb") as file:
                shutil.copyfileobj(member, file, _COPY_BUFFER_BYTES)
            member_format = _detect_format(member_path)
            if member_format == _ARCHIVE:
                raise DataError(f"{name} holds another archive, {label}.", hint="Extract it.")
            member_options = options.model_copy(update={"part": ""}) if member_format else options
            for part in iterate_parts(f"{name}/{label}", member_path, member_options, on_skip):
                yield part._replace(label=label)


def _extract_sheets(
    name: str, path: Path, directory: Path, options: SourceConfig, on_skip: SkipCallback | None
) -> Iterator[ContainerPart]:
    process = _run_converter(converter.WORKBOOK, path, directory)
    if process.returncode == converter.EXIT_UNREADABLE:
        raise DataError(
            f"{name} is not a workbook that can be read.",
            hint="If it has a password or is damaged, save it again.",
        )
    if process.returncode:
        raise DataError(
            f"{name} expands past the limit for a workbook of its size.",
            hint="Delete any stray cells far from the table, or save it as CSV.",
        )
    sheets = json.loads(process.stdout)
    csv_options = options.model_copy(update=_SHEET_CSV_OPTIONS)
    visible_names = [sheet["name"] for sheet in sheets if sheet["is_visible"]]
    selected_names = _select_labels(name, visible_names, options.part)
    for index, sheet in enumerate(sheets):
        label = sheet["name"]
        if label in selected_names:
            yield Sheet(f"{name} (sheet {label})", directory / str(index), csv_options, label)
        elif on_skip and not options.part:
            on_skip(sheet["row_count"])


def _convert_to_parquet(name: str, path: Path, directory: Path, file_format: str) -> None:
    exit_code = _run_converter(file_format, path, directory).returncode
    if exit_code == converter.EXIT_TOO_WIDE:
        raise create_column_limit_error(name)
    if exit_code == converter.EXIT_TOO_LARGE:
        raise create_expansion_error(name)
    if exit_code:
        unsupported = ""
        if file_format == converter.AVRO:
            unsupported = "has a map, a union or a codec other than deflate and snappy, "
        raise DataError(
            f"Cannot read {name} as {file_format}: it is truncated or damaged, {unsupported}or "
            "expands past the memory limit.",
            hint="If it is still being written, run again later; otherwise export it again, as "
            "Parquet if possible, or remove it.",
        )


def _run_converter(
    file_format: str, path: Path, output_directory: Path
) -> subprocess.CompletedProcess[bytes]:
    max_bytes = compute_expansion_limit(path.stat().st_size)
    arguments = (file_format, path, output_directory, max_bytes, MAX_COLUMNS)
    command = [sys.executable, "-P", converter.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, env=os.environ | _CONVERTER_ENVIRONMENT)


def _select_labels(name: str, labels: list[str], pattern: str) -> list[str]:
    """Return the entry of `labels` equal to `pattern`, or else all glob matches of `pattern`."""
    if pattern in labels:
        return [pattern]
    matches = fnmatch.filter(labels, pattern or "*")
    if pattern and not matches:
        raise DataError(
            f"{name} has no part `{pattern}`. It has: {', '.join(labels[:MAX_NAMES_IN_MESSAGE])}.",
            hint="Correct `part`.",
        )
    return matches
