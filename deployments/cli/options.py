"""Arguments and argument handling that several commands share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, override

from typer import Argument, Option
from typer.core import TyperCommand

from nightrec.schemas import Config
from nightrec.schemas.config_file import load_config

ConfigPath = Annotated[Path, Argument(metavar="CONFIG", help="The TOML config file.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
AsOf = Annotated[
    str, Option(metavar="DATE", help="Use events before this day, or 'latest'. Default: today.")
]
ModelNames = Annotated[str, Option(metavar="NAMES", help="A comma-separated subset of models.use.")]
ReleaseOption = Annotated[str | None, Option(metavar="ID", help="Default: the live release.")]

_THREAD_COUNT_VARIABLES = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LEADING_MINUS_OF_ID = re.compile(r"^-(?!-|k\d*$)")
_MINUS_PLACEHOLDER = "\0"  # No command-line argument can contain NUL.


class IdArgumentsCommand(TyperCommand):
    """A command whose ids may start with a minus. Only `--NAME` and `-k` are parsed as options."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        escaped = [_LEADING_MINUS_OF_ID.sub(_MINUS_PLACEHOLDER, argument) for argument in args]
        remaining = super().parse_args(ctx, escaped)
        ctx.params = {name: _restore_minus(value) for name, value in ctx.params.items()}
        return remaining


def _restore_minus(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_restore_minus(element) for element in value]
    if isinstance(value, str):
        return value.replace(_MINUS_PLACEHOLDER, "-")
    return value


def open_config(path: Path) -> Config:
    """Load the config at `path`, and apply `compute.threads` to the numeric libraries.

    Each library reads its environment variable once, so call `open_config` before importing the
    libraries.
    """
    config = load_config(path)
    if config.compute.threads:
        for name in _THREAD_COUNT_VARIABLES:
            os.environ[name] = str(config.compute.threads)
    return config


def resolve_source(source: str) -> str:
    """Return a URL `source` unchanged, and any other `source` as an absolute path or glob."""
    return source if "://" in source else str(Path(source).absolute())
