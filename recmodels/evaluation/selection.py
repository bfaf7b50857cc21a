"""Per-window model scoring, and model selection."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nightrec.recmodels.kernels import NO_ITEM, Compute
from nightrec.recmodels.members import Member, Request
from nightrec.recmodels.members.base import LIST_PRODUCING_ROLES
from nightrec.recmodels.members.registry import load_member_classes
from nightrec.recmodels.members.trend_blend import TrendBlendMember
from nightrec.recmodels.ranking import preference
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.training import Fits, get_fitted_members

# To be published, a generator must exceed the ranker by this fraction plus one standard error.
_MIN_RELATIVE_GAIN = 0.1


@dataclass(frozen=True, eq=False)
class WindowScores:
    """Each model's lists and per-user NDCG on one window.

    Attributes:
        lists: By model name, evaluated users x k item indices, generated as published lists are.
        ndcg: By model name, each evaluated user's NDCG.
    """

    lists: dict[str, np.ndarray]
    ndcg: dict[str, np.ndarray]


@dataclass(frozen=True)
class ModelSelection:
    """The result of model selection.

    Attributes:
        model: The model to publish.
        reason: A sentence that explains the selection.
        validation_ndcg: Each competing member's weighted mean NDCG over the windows.
        excluded_baselines: The simple baselines that `models.use` kept from competing.
    """

    model: PublishedModel
    reason: str
    validation_ndcg: dict[str, float]
    excluded_baselines: tuple[str, ...] = ()


def score_models(
    holdout: Holdout,
    fits: Fits,
    policy: Policy | None,
    compute: Compute,
    models: Sequence[PublishedModel] = (),
) -> WindowScores:
    """Generate and score each model's lists. The models share the cache of each block of users.

    Args:
        holdout: The window's users and ground truth.
        fits: The fits at its cutoff.
        policy: The rules that the lists are served under. None omits the business rules.
        compute: The thread budget.
        models: The models to score. By default, one for each member that ranks items.
    """
    if policy:
        holdout = holdout.with_served_rules(policy)
    members = get_fitted_members(fits)
    if not models:
        models = tuple(
            PublishedModel(name)
            for name, member in members.items()
            if member.role in LIST_PRODUCING_ROLES
        )
    truth = holdout.truth

    def generate_block_lists(block: Request, rows: slice) -> dict[str, np.ndarray]:
        return {
            model.name: _resize_lists(model.generate_lists(block).items, truth.k)
            for model in models
        }

    blocks = Request(holdout.fold, holdout.rules, members).map_blocks(generate_block_lists, compute)
    lists = {model.name: np.vstack([block[model.name] for block in blocks]) for model in models}
    return WindowScores(lists, {name: truth.compute_ndcg(items) for name, items in lists.items()})


def select_model(
    windows: Sequence[WindowScores],
    final_fits: Fits,
    preference_weight: float,
    requested_names: Collection[str] | None = None,
) -> ModelSelection:
    """Select the last ranker, unless the best generator has a higher NDCG in all `windows`.

    The generator's gain must be `_MIN_RELATIVE_GAIN` plus one standard error. The ranker's final
    fit is trained on more windows than the fits that were scored, and a generator that has a small
    gain tends to score lower in the next window.

    Args:
        windows: The scores on the tuning and validation windows. There may be none.
        final_fits: The fits at the final cutoff. Only their members can be selected.
        preference_weight: `lists.preference`. It is ignored if the dual GCN has no fit.
        requested_names: `models.use`.
    """
    members = get_fitted_members(final_fits)
    excluded_baselines = _find_excluded_baselines(members, requested_names)
    members = {name: member for name, member in members.items() if name not in excluded_baselines}
    rankers = [name for name, member in members.items() if member.role == "ranker"]
    windows = [window for window in windows if set(rankers) <= window.ndcg.keys()]
    # A generator that is missing from a window is excluded, so that the window remains usable.
    generators = [
        name
        for name, member in members.items()
        if member.role == "generator" and all(name in window.ndcg for window in windows)
    ]
    generators.sort(key=lambda name: -members[name].quota)  # Ties go to the largest quota.
    mean_ndcg = _average_ndcg_over_windows([*generators, *rankers], windows)
    if not rankers:
        generators = _drop_blends_without_clear_lead(generators, members, windows, mean_ndcg)
    generator = max(generators, key=lambda name: mean_ndcg.get(name, 0))

    selected_name = generator
    scope = f"{len(windows)} validation windows" if len(windows) > 1 else "one validation window"
    if not windows:
        reason = f"With no validation window, {generator} is the default."
    elif not rankers:
        best_ndcg = max(mean_ndcg.values())
        verb = "had" if mean_ndcg[generator] == best_ndcg else "was not clearly behind"
        reason = f"{generator} {verb} the best NDCG on {scope}, {best_ndcg:.4f}."
    else:
        ranker = rankers[-1]
        if not all(_has_significant_improvement(window, generator, ranker) for window in windows):
            selected_name = ranker
        if mean_ndcg[ranker] > mean_ndcg[generator]:
            verb = "beat"
        elif selected_name == ranker:
            verb = "was not clearly behind"
        else:
            verb = "did not beat"
        reason = (
            f"On {scope} {ranker} {verb} the best single member, {generator}: NDCG "
            f"{mean_ndcg[ranker]:.4f} against {mean_ndcg[generator]:.4f}."
        )
    if preference.REQUIRED_MEMBER not in members:
        preference_weight = 0.0
    model = PublishedModel(selected_name, preference_weight)
    return ModelSelection(model, reason, mean_ndcg, excluded_baselines)


def _find_excluded_baselines(
    members: Mapping[str, Member], requested_names: Collection[str] | None
) -> tuple[str, ...]:
    """Return the blends of `members` that are not requested, if only baselines are requested.

    `use = ["trending"]` asks for that list, so `item_knn` must not replace it.
    """
    classes = load_member_classes()
    if requested_names is None or not all(classes[name].simple for name in requested_names):
        return ()
    return tuple(
        name
        for name, member in members.items()
        if isinstance(member, TrendBlendMember) and name not in requested_names
    )


def _drop_blends_without_clear_lead(
    generators: list[str],
    members: Mapping[str, Member],
    windows: Sequence[WindowScores],
    mean_ndcg: Mapping[str, float],
) -> list[str]:
    """Return `generators` without the blends that do not clearly beat the best other generator.

    A blend is trained regardless of `models.use`, so it needs the same lead to replace a requested
    generator as to replace a ranker.
    """
    others = [name for name in generators if not isinstance(members[name], TrendBlendMember)]
    best_other = max(others, key=lambda name: mean_ndcg.get(name, 0))
    return [
        name
        for name in generators
        if name in others
        or all(_has_significant_improvement(window, name, best_other) for window in windows)
    ]


def _resize_lists(lists: np.ndarray, k: int) -> np.ndarray:
    """Truncate or pad `lists` to `k` columns, so that the ranks past their length are misses."""
    padding = max(k - lists.shape[1], 0)
    return np.pad(lists[:, :k], ((0, 0), (0, padding)), constant_values=NO_ITEM)


def _average_ndcg_over_windows(
    names: list[str], windows: Sequence[WindowScores]
) -> dict[str, float]:
    """Average each model's NDCG, weighting each window by the reciprocal of its best NDCG.

    This normalization prevents a window with high NDCG for all models from dominating the mean.
    """
    if not windows:
        return {}
    best_ndcgs = [
        max(float(ndcg.mean()) for ndcg in window.ndcg.values()) or 1 for window in windows
    ]
    total_weight = sum(1 / best_ndcg for best_ndcg in best_ndcgs)
    weights = [1 / best_ndcg / total_weight for best_ndcg in best_ndcgs]
    return {
        name: sum(
            weight * float(window.ndcg[name].mean())
            for weight, window in zip(weights, windows, strict=True)
        )
        for name in names
    }


def _has_significant_improvement(window: WindowScores, challenger: str, default: str) -> bool:
    differences = window.ndcg[challenger] - window.ndcg[default]
    standard_error = differences.std() / len(differences) ** 0.5
    threshold = _MIN_RELATIVE_GAIN * window.ndcg[default].mean()
    return bool(differences.mean() - standard_error >= threshold)
