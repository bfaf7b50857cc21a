"""Walk-forward training. This is the only definition of the order of fits and observations.

Callback results are only passed to other callbacks, and are never read. The results can therefore
be values in memory, or futures of cached results.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from nightrec.recmodels.data import Stage, Window
from nightrec.recmodels.members import Member
from nightrec.recmodels.members.base import WindowObserver
from nightrec.recmodels.members.registry import add_dependencies
from nightrec.recmodels.training.fits import FitJob
from nightrec.recmodels.training.plan import TrainingPlan
from nightrec.recmodels.training.screening import Screening


@dataclass(frozen=True)
class WindowSplit[FoldT, HoldoutT, FitT]:
    """The training fold, the holdout and the members' fits for one cutoff.

    Attributes:
        window: The window that starts at the cutoff.
        fold: The data before the cutoff.
        holdout: The ground truth in the window. Empty for the final cutoff.
        fits: Each member's fit, by name.
    """

    window: Window
    fold: FoldT
    holdout: HoldoutT
    fits: dict[str, FitT] = field(default_factory=dict)


def run_walk_forward[FoldT, HoldoutT, FitT, EvidenceT](
    plan: TrainingPlan,
    windows: Sequence[Window],
    split_at: Callable[[Window], WindowSplit[FoldT, HoldoutT, FitT]],
    fit: Callable[
        [FitJob, FoldT, dict[str, FitT], FitT | None, list[EvidenceT], list[EvidenceT]], FitT
    ],
    observe: Callable[[Window, type[WindowObserver], HoldoutT, dict[str, FitT]], EvidenceT],
) -> dict[Stage, WindowSplit[FoldT, HoldoutT, FitT]]:
    """Fit the members of `plan` at the start of each of `windows`, using only earlier evidence.

    Args:
        plan: The members and their settings.
        windows: The windows, oldest first.
        split_at: Builds a window's fold and holdout.
        fit: Fits one member, given the positional arguments of `fit_member`.
        observe: Gathers evidence, given the window and then the first three arguments of
            `observe_window`.

    Returns:
        For each stage, the split and the fits of its last window.
    """
    splits = {}
    evidence: dict[Hashable, list[EvidenceT]] = {}
    screenings: list[EvidenceT] = []
    previous_fits: dict[str, FitT] = {}
    screened_names = _get_screened_names(plan)
    for window in windows:
        split = split_at(window)
        fits: dict[str, FitT] = {}
        for member_class in plan.get_members_at_stage(window.stage):
            name = member_class.name
            # The thresholds are losses from an earlier cutoff than the validation window's.
            thresholds = (
                () if window.stage == "validation" else plan.pruning_thresholds.get(name, ())
            )
            is_screened = name in screened_names and window.stage == "tuning"
            fits[name] = fit(
                FitJob(member_class, plan.settings[name], window, plan.seed, thresholds),
                split.fold,
                {other: fits[other] for other in plan.get_upstream_names(name)},
                previous_fits.get(name),
                evidence.get(member_class.get_evidence_key(), []),
                screenings if is_screened else [],
            )
        splits[window.stage] = replace(split, fits=fits)
        previous_fits = fits
        if window is windows[-1]:
            break

        # The lists are replaced and not appended to, since pending fits reference the old lists.
        if screened_names and window.stage == "training":
            generator_fits = _select_generator_fits(plan, fits)
            screenings = [*screenings, observe(window, Screening, split.holdout, generator_fits)]
        for key, member_class in _select_observers(plan, window.stage).items():
            observed_fits = _select_observed_fits(plan, member_class, fits)
            window_evidence = observe(window, member_class, split.holdout, observed_fits)
            evidence[key] = [*evidence.get(key, []), window_evidence]
    return splits


def _get_screened_names(plan: TrainingPlan) -> set[str]:
    """Return the names of the members of `plan` that screening may skip."""
    names = {member_class.name for member_class in plan.member_classes if member_class.optional}
    return names - plan.required_members


def _select_generator_fits[FitT](plan: TrainingPlan, fits: dict[str, FitT]) -> dict[str, FitT]:
    """Return the generators' `fits`, with those of the members that they depend on."""
    names = add_dependencies(
        member_class.name
        for member_class in plan.member_classes
        if member_class.role == "generator"
    )
    return {name: fit for name, fit in fits.items() if name in names}


def _select_observers(plan: TrainingPlan, stage: Stage) -> dict[Hashable, type[Member]]:
    """Return the members that observe a window of `stage`, by evidence key.

    Members with the same key share their evidence, and the last of them gathers it.
    """
    observers = {}
    for member_class in plan.member_classes:
        key = member_class.get_evidence_key()
        # The rankers' final fit trains on the test window, but no member selects a setting on it.
        may_observe = stage != "test" or member_class.role == "ranker"
        if key is not None and may_observe:
            observers[key] = member_class
    return observers


def _select_observed_fits[FitT](
    plan: TrainingPlan, member_class: type[Member], fits: dict[str, FitT]
) -> dict[str, FitT]:
    """Return the subset of `fits` that `member_class.observe` reads.

    A ranker also reads its own fit, to compute out-of-time logits.
    """
    names = plan.get_upstream_names(member_class.name)
    if member_class.role == "ranker":
        names.append(member_class.name)
    return {name: fits[name] for name in names if name in fits}
