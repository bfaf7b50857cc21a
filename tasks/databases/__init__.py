"""Access to users' databases. Messages omit database URLs, which can contain passwords."""

import os
from importlib import import_module
from typing import Any

from nightrec.schemas import ConfigError


def read_database_url(variable: str) -> str:
    """Return the URL in the environment variable `variable`.

    Raises:
        ConfigError: If `variable` is not set to a URL.
    """
    url = os.environ.get(variable, "").strip()
    if "://" not in url:
        raise ConfigError(
            f"{variable} holds no database URL.",
            hint=f"Set the environment variable {variable}, wherever nightrec runs, to a URL such "
            "as postgresql://USER:PASSWORD@HOST/NAME.",
        )
    return url


def import_driver(module: str, extra: str) -> Any:
    """Import the optional `module`, which the extra `extra` of nightrec installs.

    Raises:
        ConfigError: If `module` is not installed.
    """
    try:
        return import_module(module)
    except ImportError:
        package = module.partition(".")[0].replace("_", "-")
        raise ConfigError(
            f"The package {package} is not installed.",
            hint=f'Install it with the extra: pip install "nightrec[{extra}]".',
        ) from None
