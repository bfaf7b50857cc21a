"""The base class of the versioned JSON documents in a store."""

import json
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from nightrec.schemas.errors import ConfigError, CorruptDataError


class VersionedDocument(BaseModel):
    """A stored JSON document that records the version of its format.

    Attributes:
        format_version: Each subclass sets the default to the newest supported version.
    """

    format_version: int

    def to_bytes(self) -> bytes:
        """Serialize the document as indented JSON in UTF-8."""
        return self.model_dump_json(indent=1).encode()

    @classmethod
    def from_bytes(cls, name: str, data: bytes) -> Self:
        """Parse a document of the current or an earlier format.

        Args:
            name: The key or location to show in errors.
            data: The stored JSON.

        Raises:
            CorruptDataError: If `data` is not valid JSON or fails validation.
            ConfigError: If the document has a newer format than this version can read.
        """
        try:
            document = json.loads(data)
            version = int(document["format_version"])
            if version <= cls.model_fields["format_version"].default:
                return cls.model_validate(cls.upgrade_fields(document, version))
        except ValidationError as error:
            raise CorruptDataError(f"{name} is damaged ({error.errors()[0]['msg']})") from None
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            raise CorruptDataError(f"{name} is damaged (not valid JSON)") from None
        raise ConfigError(
            f"{name} has format version {version}.", hint="Upgrade nightrec to read it."
        )

    @classmethod
    def from_bytes_or_default(cls, name: str, data: bytes | None) -> Self:
        """Parse a document as `from_bytes` does, or return the defaults if `data` is None."""
        if data is None:
            return cls.model_validate({})
        return cls.from_bytes(name, data)

    @classmethod
    def upgrade_fields(cls, document: dict[str, Any], version: int) -> dict[str, Any]:
        """Convert `document` from format `version` to the current fields, before validation.

        A subclass whose stored fields have changed overrides this method.
        """
        return document


def rename_fields(document: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    """Return a copy of `document` with the keys in `new_names` replaced."""
    return {new_names.get(name, name): value for name, value in document.items()}
