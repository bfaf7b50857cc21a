"""Serialization of fitted members, and migration of fields saved by earlier versions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, dataclass_transform

from nightrec.recmodels.data import codec
from nightrec.schemas import ConfigError


class Versioned:
    """A class that model files and cache keys identify by name and version.

    Attributes:
        name: A lower-case identifier. A member's name selects the config section `[models.NAME]`,
            and is the member's `kind` in a release.
        version: The schema version. Increment when the stored fields or their semantics change.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1


@dataclass_transform(eq_default=False)
class Persistent(Versioned):
    """A class whose annotated fields are its stored state. Subclasses are frozen dataclasses.

    A field may contain arrays, sparse matrices, polars series, JSON values and dataclasses of
    these types. Annotate an array that has a row for each user as `PerUser`.

    Attributes:
        renamed_fields: For each version that only renamed fields, a mapping of old to new names.
            The old name of a nested field is a dotted path: `{2: {"tags.usual": "shares"}}`.
    """

    renamed_fields: ClassVar[Mapping[int, Mapping[str, str]]] = {}

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    def save(self) -> dict[str, Any]:
        """Return the name, version and fields, as a tree that `codec.encode` accepts."""
        return {"kind": self.name, "version": self.version, "fields": codec.get_fields(self)}

    @classmethod
    def load(cls, fields: dict[str, Any], version: int) -> Self:
        """Build an instance from stored fields, applying `renamed_fields` to an older version.

        For any other change, override this method to convert `fields`, and then call
        `super().load(fields, cls.version)`.

        Args:
            fields: The decoded fields that `save` returned.
            version: The version that saved them.

        Raises:
            ConfigError: If `version` cannot be converted to the installed version.
        """
        while version < cls.version and version + 1 in cls.renamed_fields:
            version += 1
            for old_path, new_name in cls.renamed_fields[version].items():
                fields = _rename_field(fields, old_path, new_name)
        if version != cls.version:
            raise ConfigError(
                f"The model holds version {version} of `{cls.name}`, but version {cls.version} is "
                "installed.",
                hint="Upgrade the package that provides it, or publish a new release.",
            )
        return codec.validate_tree(cls, fields)


def _rename_field(fields: dict[str, Any], old_path: str, new_name: str) -> dict[str, Any]:
    """Return a shallow copy of `fields` with the field at the dotted `old_path` renamed."""
    key, _, nested_path = old_path.partition(".")
    if nested_path:
        return fields | {key: _rename_field(fields[key], nested_path, new_name)}
    return {new_name if name == key else name: value for name, value in fields.items()}
