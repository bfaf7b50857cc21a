"""The training plan: the members to fit, with their settings, stages and dependencies."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import ValidationError

from nightrec.recmodels.data import Stage
from nightrec.recmodels.members import Member
from nightrec.recmodels.members.registry import add_dependencies, load_member_classes
from nightrec.recmodels.ranking import preference
from nightrec.schemas import ConfigError
from nightrec.schemas.config import MembersConfig, ModelConfig
from nightrec.schemas.config_file import format_validation_error, suggest_name
from nightrec.schemas.section import Section

_EVALUATED_STAGES: tuple[Stage, ...] = ("test", "final")


@dataclass(frozen=True)
class TrainingPlan:
    """The members that a run fits.

    Attributes:
        settings: The settings of each member that runs, by name, in training order.
        seed: The seed of every fit.
        pruning_thresholds: For a tuning trial, the loss thresholds of each member's fits.
        required_members: The names of the members that screening must not skip.
    """

    settings: dict[str, Section]
    seed: int
    pruning_thresholds: dict[str, tuple[float, ...]] = field(default_factory=dict)
    required_members: frozenset[str] = field(default=frozenset(), compare=False)

    @classmethod
    def from_config(cls, config: ModelConfig) -> Self:
        """Build the plan from `config`, and validate the member sections of `[models]`.

        Raises:
            ConfigError: If a member or a setting is unknown or invalid, or `lists.preference` is
                set without the `dual_gcn` member.
        """
        classes = load_member_classes()
        _validate_section_names(config.models)
        requested_names = set(classes)
        if config.models.use is not None:
            requested_names = add_dependencies(validate_member_names(config.models.use))
        settings: dict[str, Section] = {}
        for name, member_class in classes.items():
            member_settings = _parse_member_settings(member_class, config)
            is_implied = member_class.automatic and set(member_class.needs) <= settings.keys()
            if (name in requested_names or is_implied) and member_class.is_applicable(config):
                settings[name] = member_settings
        plan = cls(settings, config.seed)
        if not config.lists.preference:
            return plan
        if preference.REQUIRED_MEMBER not in settings:
            raise ConfigError(
                f'lists.preference needs "{preference.REQUIRED_MEMBER}" in models.use.'
            )
        return plan.with_required_members([preference.REQUIRED_MEMBER])

    @property
    def member_classes(self) -> list[type[Member]]:
        """The classes of the members that run, in training order."""
        classes = load_member_classes()
        return [classes[name] for name in self.settings]

    def get_members_at_stage(self, stage: Stage) -> list[type[Member]]:
        """Return the classes of the members whose fit at `stage` is used, in training order."""
        return [
            member_class
            for member_class in self.member_classes
            if self._is_member_used_at_stage(member_class, stage)
        ]

    def get_upstream_names(self, name: str) -> list[str]:
        """Return the names of the members whose fits the member `name` receives.

        A ranker receives all earlier generators, feature members and rankers. Any other member
        receives its transitive `needs`.
        """
        classes = load_member_classes()
        names = list(self.settings)
        earlier_names = names[: names.index(name)]
        if classes[name].role == "ranker":
            unused_roles = ("baseline", "cold_start", "session")
            return [other for other in earlier_names if classes[other].role not in unused_roles]
        dependencies = add_dependencies([name])
        return [other for other in earlier_names if other in dependencies]

    def with_required_members(self, names: Iterable[str]) -> Self:
        """Return a copy in which screening cannot skip `names` or their dependencies."""
        required_names = add_dependencies(set(names) & self.settings.keys())
        return replace(self, required_members=self.required_members | required_names)

    def restrict_to_member(self, name: str) -> Self:
        """Return a copy with only the member `name`, its upstream members and essential members."""
        retained_names = {name, *self.get_upstream_names(name)}
        retained_names.update(
            member_class.name for member_class in self.member_classes if member_class.essential
        )
        settings = {key: section for key, section in self.settings.items() if key in retained_names}
        return replace(self, settings=settings)

    def to_config_section(self) -> dict[str, Any]:
        """Return the plan as the JSON form of `[models]`, with every default written out."""
        section: dict[str, Any] = {"use": list(self.settings)}
        for name, settings in self.settings.items():
            if values := settings.model_dump(mode="json"):
                section[name] = values
        return section

    def _is_member_used_at_stage(self, member_class: type[Member], stage: Stage) -> bool:
        match member_class.role:
            case "cold_start":
                return stage == "final"
            case "baseline":
                return stage in _EVALUATED_STAGES
            case "session":
                return stage in ("validation", *_EVALUATED_STAGES)
            case "ranker":
                return stage != "training"
            case "features" if member_class.automatic:
                has_consumer = any(
                    other.role == "ranker" or member_class.name in other.needs
                    for other in self.member_classes
                )
                return has_consumer or (member_class.essential and stage in _EVALUATED_STAGES)
            case _:
                return True


def validate_member_names(names: Iterable[str]) -> list[str]:
    """Return `names` in training order.

    Raises:
        ConfigError: If a name is not that of an installed member.
    """
    classes = load_member_classes()
    names = list(names)
    for name in names:
        if name not in classes:
            choices = [key for key, member_class in classes.items() if not member_class.automatic]
            raise ConfigError(
                f"There is no model `{name}`.", hint=f"Choose from: {', '.join(choices)}."
            )
    return [name for name in classes if name in names]


def select_models(config: ModelConfig, names: str) -> MembersConfig:
    """Return `config.models` with `use` set to the comma-separated `names`, if non-blank.

    Raises:
        ConfigError: If a name is not that of an installed member.
    """
    selected_names = validate_member_names(re.findall(r"[^\s,]+", names.lower()))
    return config.models.model_copy(update={"use": tuple(selected_names)} if selected_names else {})


def get_member_names(setting_names: Iterable[str]) -> set[str]:
    """Return the member names in `setting_names`, which have the form `member.key`."""
    return {name.partition(".")[0] for name in setting_names}


def apply_tuned_settings(config: ModelConfig, settings: Mapping[str, Any]) -> ModelConfig:
    """Return a copy of `config` with `settings`, keyed by `member.key`, applied as defaults.

    A value that is written in the config takes precedence. Unknown members and keys are ignored.
    """
    classes = load_member_classes()
    sections = config.models.model_dump()
    for setting_name, value in settings.items():
        member_name, _, key = setting_name.partition(".")
        if member_name in classes and key in classes[member_name].Settings.model_fields:
            sections.setdefault(member_name, {}).setdefault(key, value)
    return config.model_copy(update={"models": MembersConfig(**sections)})


def _validate_section_names(models: MembersConfig) -> None:
    classes = load_member_classes()
    for key in models.model_extra or ():
        if key not in classes:
            suggestion = suggest_name(key, [*classes, *MembersConfig.model_fields])
            raise ConfigError(
                f"`models.{key}` is not a key, nor an installed member.", hint=suggestion.strip()
            )


def _parse_member_settings(member_class: type[Member], config: ModelConfig) -> Section:
    try:
        return member_class.parse_settings(config)
    except ValidationError as error:
        prefix = f"models.{member_class.name}."
        raise ConfigError(format_validation_error(error, member_class.Settings, prefix)) from None
