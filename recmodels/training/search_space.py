"""The hyperparameter search space, assembled from the members' declarations."""

from collections.abc import Sequence
from typing import Any

from optuna import distributions

from nightrec.recmodels.members import Between, Member
from nightrec.recmodels.training.plan import TrainingPlan, validate_member_names
from nightrec.schemas import ConfigError, ModelConfig

SearchSpace = dict[str, distributions.BaseDistribution]


def build_search_space(config: ModelConfig, member_names: Sequence[str] = ()) -> SearchSpace:
    """Return a distribution for each setting to tune, named like `member.key`.

    A setting that is written in the config is not tuned.

    Args:
        config: The config.
        member_names: `tuning.models`. By default, the members with `always_tuned`. An automatic
            member is then included only if a ranker reads its features.

    Raises:
        ConfigError: If no setting is left to tune.
    """
    space = {}
    for member_class in _select_tuned_members(config, member_names):
        fixed_settings = getattr(config.models, member_class.name, {})
        for key, values in member_class.search_space.items():
            if key not in fixed_settings:
                space[f"{member_class.name}.{key}"] = _build_distribution(values)
    if not space:
        raise ConfigError(
            "There is nothing to tune.", hint="Name a model of models.use in tuning.models."
        )
    return space


def get_tuned_settings(plan: TrainingPlan, space: SearchSpace) -> dict[str, Any]:
    """Return the value in `plan` of each setting in `space`."""
    sections = plan.to_config_section()
    settings = {}
    for name in space:
        member_name, _, key = name.partition(".")
        settings[name] = sections[member_name][key]
    return settings


def _select_tuned_members(config: ModelConfig, member_names: Sequence[str]) -> list[type[Member]]:
    classes = TrainingPlan.from_config(config).member_classes
    tunable = [member_class for member_class in classes if member_class.search_space]
    if names := validate_member_names(member_names):
        return [member_class for member_class in tunable if member_class.name in names]
    if not any(member_class.role == "ranker" for member_class in classes):
        tunable = [member_class for member_class in tunable if not member_class.automatic]
    return [member_class for member_class in tunable if member_class.always_tuned] or tunable


def _build_distribution(values: Between | Sequence[Any]) -> distributions.BaseDistribution:
    if isinstance(values, Between):
        return distributions.FloatDistribution(values.low, values.high, log=values.log)
    if isinstance(values, range):
        return distributions.IntDistribution(values[0], values[-1], step=values.step)
    return distributions.CategoricalDistribution(values)
