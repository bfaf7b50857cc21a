"""The base class and the common field types of the config's sections."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _wrap_string_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_string_in_list)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """An immutable section of the config, which rejects unknown keys, infinity and NaN.

    The string below each field is published as its description in docs/settings.md.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
