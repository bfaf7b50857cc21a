"""The part of the config that a release's manifest records."""

from typing import Any

from nightrec.schemas import Config, ModelConfig
from nightrec.schemas.sources import SourceConfig

# The parts of the config that affect a release. Paths may change while the lists stay the same.
_INCLUDED_SECTIONS = {*ModelConfig.model_fields, "items", "users", "gate", "report"}
_EXCLUDED_KEYS = {
    "items": set(SourceConfig.model_fields),
    "users": set(SourceConfig.model_fields),
    "evaluation": {"unbiased_sample"},
}


def dump_release_config(config: Config) -> dict[str, Any]:
    """Return the sections of `config` that affect a release, as a manifest stores them."""
    return config.model_dump(mode="json", include=_INCLUDED_SECTIONS, exclude=_EXCLUDED_KEYS)
