"""Loading of a config file, and error messages that name the invalid key and its correction."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.config import Config, RecommenderConfig
from nightrec.schemas.errors import ConfigError
from nightrec.schemas.lists import ShelfConfig
from nightrec.schemas.sources import ExportConfig

# The minimum similarity, on difflib's scale from 0 to 1, at which a name is suggested.
_MIN_SIMILARITY = 0.8
# The minimum name length at which an anagram is also suggested.
_MIN_ANAGRAM_LENGTH = 4
# The sections whose subsections the user names, as in `[shelves.NAME]`.
_USER_NAMED_SECTIONS: dict[str, type[BaseModel]] = {"shelves": ShelfConfig, "exports": ExportConfig}


def load_config(path: str | Path) -> Config:
    """Load and validate a TOML config, resolving its relative paths against its directory.

    Raises:
        ConfigError: If the file is unreadable, is not TOML, or has an invalid key or value.
    """
    path = Path(path).expanduser().absolute()
    try:
        document = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(
            f"Cannot read the config {path}: {error.strerror}.",
            hint="Check the path, or write a config with `nightrec init LOGS`.",
        ) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    try:
        return Config.model_validate(document, context=path.parent)
    except ValidationError as error:
        raise ConfigError(f"In {path}: {format_validation_error(error)}") from None


def format_validation_error(
    error: ValidationError, section: type[BaseModel] = Config, prefix: str = ""
) -> str:
    """Format each invalid key in `error`, omitting its value, which could be a secret.

    Args:
        error: The error that validating `section` raised.
        section: The class whose keys are suggested for a misspelled key.
        prefix: The section's path in the config, such as `"models.slim."`.
    """
    valid_keys = [prefix + key for key in list_all_keys(section)]
    # pydantic also reports a list as too short when its only entry is invalid.
    details = [detail for detail in error.errors() if detail["type"] != "too_short"]
    return " ".join(
        _format_error_detail(detail, valid_keys, prefix) for detail in details or error.errors()
    )


def require_columns(
    config: RecommenderConfig, side: str, table_columns: Sequence[str]
) -> dict[str, str]:
    """Resolve each column that the list rules of `config` read to a name in `table_columns`.

    Args:
        config: The config whose rules are checked.
        side: `"user"` or `"item"`.
        table_columns: The column names of the attribute table of `side`.

    Returns:
        The name in `table_columns` of each rule column, such as `{"item.price": "Price"}`.

    Raises:
        ConfigError: If the table lacks one of the columns.
    """
    spellings = {normalize_column_name(column): column for column in table_columns}
    resolved_columns = {}
    for rule_column, column in config.get_table_columns(side).items():
        if column in table_columns:
            resolved_columns[rule_column] = column
        elif normalize_column_name(column) in spellings:
            resolved_columns[rule_column] = spellings[normalize_column_name(column)]
        else:
            config_key = config.get_rule_columns()[rule_column]
            raise ConfigError(
                f"{config_key} names {rule_column}, but the {side} table has no column "
                f"`{column}`.{suggest_name(column, table_columns)}",
                hint="Correct the name, or add the column.",
            )
    return resolved_columns


def suggest_name(invalid_name: str, valid_names: Iterable[str]) -> str:
    """Suggest the valid name that differs from `invalid_name` by a typo, or only by its section.

    Returns:
        A sentence with a leading space, or `""` if no similarity reaches `_MIN_SIMILARITY`.
    """
    best_name = max(
        valid_names, key=lambda name: _compute_similarity(name, invalid_name), default=None
    )
    if best_name and _compute_similarity(best_name, invalid_name) >= _MIN_SIMILARITY:
        return f" Did you mean `{best_name}`?"
    return ""


def list_all_keys(section: type[BaseModel]) -> list[str]:
    """Return the keys of `section`, followed by the dotted keys of its nested sections."""
    keys = list(section.model_fields)
    for name, field in section.model_fields.items():
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                keys += [f"{name}.{nested_key}" for nested_key in list_all_keys(annotation)]
    return keys


def _compute_similarity(valid_name: str, invalid_name: str) -> float:
    """Return the similarity, from 0 to 1, of two names that may have a dotted section prefix."""
    valid_section, _, valid_leaf = normalize_column_name(valid_name).rpartition(".")
    invalid_section, _, invalid_leaf = normalize_column_name(invalid_name).rpartition(".")
    if valid_section != invalid_section:
        return _MIN_SIMILARITY if valid_leaf == invalid_leaf else 0.0
    similarity = difflib.SequenceMatcher(None, valid_leaf, invalid_leaf).ratio()
    if len(valid_leaf) >= _MIN_ANAGRAM_LENGTH and sorted(valid_leaf) == sorted(invalid_leaf):
        return max(similarity, _MIN_SIMILARITY)
    return similarity


def _format_error_detail(detail: Mapping[str, Any], valid_keys: list[str], prefix: str) -> str:
    location = detail["loc"]
    key = prefix + ".".join(map(str, location))
    if detail["type"] == "missing":
        return f"`{key}` is missing; add it."
    if location[-1:] == ("[key]",):
        return (
            f"`{key.removesuffix('.[key]')}` cannot name a file. "
            "Use up to 40 lower-case letters, digits, - and _."
        )
    if detail["type"] == "extra_forbidden":
        return f"`{key}` is not a key.{_suggest_key(key, location, valid_keys) or ' Remove it.'}"
    message = detail["msg"].removeprefix("Value error, ")
    return f"`{key}`: {message}." if key else f"{message}."


def _suggest_key(key: str, location: tuple[str, ...], valid_keys: list[str]) -> str:
    """Suggest the unique match of `key` in another section, or else a similar valid key."""
    if section := _USER_NAMED_SECTIONS.get(location[0]):
        section_path = key.rpartition(".")[0]
        valid_keys = [f"{section_path}.{name}" for name in section.model_fields]
    keys_with_same_name = [
        valid_key
        for valid_key in valid_keys
        if valid_key.rpartition(".")[2] == location[-1]
        and not valid_key.startswith(tuple(_USER_NAMED_SECTIONS))
    ]
    if len(keys_with_same_name) == 1:
        return f" Did you mean `{keys_with_same_name[0]}`?"
    return suggest_name(key, valid_keys)
