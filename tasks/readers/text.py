"""Reading a plain or compressed text file in blocks, with limits on line length and expansion."""

import io
import re
from collections.abc import Generator
from pathlib import Path

import pyarrow as pa

from nightrec.schemas import DataError
from nightrec.schemas.config import LogsConfig
from nightrec.schemas.hints import ConfigKey
from nightrec.schemas.sources import SourceConfig

BLOCK_CHARACTERS = 8 << 20  # Also the maximum length of a line.
# Against decompression bombs, a file may expand to the allowance plus this multiple of its size.
MAX_EXPANSION_RATIO = 200
EXPANSION_ALLOWANCE_BYTES = 64 << 20
# How far a block is extended in search of a closing quote.
_MAX_QUOTED_LINES = 200
_CODECS_BY_SIGNATURE = {rb"\x1f\x8b": "gzip", rb"\x28\xb5": "zstd", rb"BZh\d1AY": "bz2"}
_SIGNATURE_BYTES = 8


def read_text_blocks(
    file_name: str,
    path: Path,
    options: SourceConfig,
    complete_lines: bool = True,
    block_characters: int | None = None,
) -> Generator[str]:
    """Yield blocks of decompressed, decoded text from `path`, normalizing line endings to LF.

    Args:
        file_name: The name to use in errors.
        path: The local file.
        options: Specifies the encoding and the quote character.
        complete_lines: Whether to extend each block to the end of its line and its quoted field.
        block_characters: The length of a block before that extension. Default: BLOCK_CHARACTERS.

    Raises:
        DataError: If the file is invalid in `options.encoding`, exceeds `compute_expansion_limit`,
            or has a line longer than BLOCK_CHARACTERS.
    """
    codec = _detect_codec(path)
    raw_file = pa.OSFile(str(path))
    stream = pa.CompressedInputStream(raw_file, codec) if codec else raw_file
    encoding = "utf-8-sig" if options.encoding == "utf-8" else options.encoding
    character_count = 0
    with io.TextIOWrapper(stream, encoding) as file:
        try:
            while block := file.read(block_characters or BLOCK_CHARACTERS):
                if complete_lines:
                    block += _read_line(file_name, file)
                    # An odd number of quotes may mean that a field continues on the next line.
                    if options.quote and options.quote in block and block.count(options.quote) % 2:
                        block += _read_through_closing_quote(file_name, file, options.quote)
                character_count += len(block)
                if character_count > compute_expansion_limit(raw_file.tell()):
                    raise create_expansion_error(file_name)
                yield block
        except UnicodeError:
            raise _create_encoding_error(file_name, options) from None


def compute_expansion_limit(stored_bytes: int) -> int:
    """Return the maximum decompressed size, in bytes, of a file of `stored_bytes`."""
    return EXPANSION_ALLOWANCE_BYTES + MAX_EXPANSION_RATIO * stored_bytes


def create_expansion_error(file_name: str) -> DataError:
    """Create the error for `file_name` exceeding `compute_expansion_limit`."""
    return DataError(
        f"{file_name} expands more than {MAX_EXPANSION_RATIO} times, and may be a decompression "
        "bomb.",
        hint="Remove it, or decompress it yourself if it is valid.",
    )


def _create_encoding_error(file_name: str, options: SourceConfig) -> DataError:
    key = ConfigKey("logs.encoding" if isinstance(options, LogsConfig) else "encoding")
    return DataError(
        f"{file_name} is not Parquet, Avro, ORC, Feather, a workbook or a zip archive, nor text "
        f"in {options.encoding}.",
        hint=t'If it is text, set {key} to the one it was saved in, such as "cp1252" or "utf-16".',
    )


def _detect_codec(path: Path) -> str | None:
    with path.open("rb") as file:
        first_bytes = file.read(_SIGNATURE_BYTES)
    for signature, codec in _CODECS_BY_SIGNATURE.items():
        if re.match(signature, first_bytes):
            return codec
    return None


def _read_line(file_name: str, file: io.TextIOWrapper) -> str:
    line = file.readline(BLOCK_CHARACTERS)
    if len(line) == BLOCK_CHARACTERS:
        raise DataError(
            f"{file_name} has a line of more than {BLOCK_CHARACTERS >> 20} MB.",
            hint="Export it with one event per line.",
        )
    return line


def _read_through_closing_quote(file_name: str, file: io.TextIOWrapper, quote: str) -> str:
    text = ""
    for _ in range(_MAX_QUOTED_LINES):
        line = _read_line(file_name, file)
        text += line
        if line.count(quote) % 2 or len(text) > BLOCK_CHARACTERS:
            break
    return text
