"""The objective of a tuning trial, and the paired test that adopts a study's best trial."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special

from nightrec.recmodels.data import Window
from nightrec.recmodels.evaluation.selection import WindowScores
from nightrec.recmodels.members.registry import find_dependents, load_member_classes

# Rankers train on the windows before these, so no earlier window can score a ranker.
SCORED_WINDOW_COUNT = 2
_FALSE_ADOPTION_RATE = 0.05  # For the whole study, if no trial improves on the current settings.


@dataclass(frozen=True)
class TrialComparison:
    """The paired comparison of a trial with the current settings, pooled over the scored windows.

    Attributes:
        current_ndcg: The objective of the current settings.
        gain: The mean per-user NDCG of the trial minus that of the current settings.
        gain_low: The one-sided lower confidence bound of `gain`, corrected for multiple trials.
        window_gains: The gain in each window, oldest first.
    """

    current_ndcg: float
    gain: float
    gain_low: float
    window_gains: tuple[float, ...]

    @property
    def is_adopted(self) -> bool:
        """Whether the gain is significant, and is positive in every window."""
        return self.gain_low > 0 and min(self.window_gains) > 0


def get_windows_before_test(windows: Iterable[Window]) -> list[Window]:
    """Return the `windows` that tuning may read. The last `SCORED_WINDOW_COUNT` score a trial."""
    return [window for window in windows if window.stage not in ("test", "final")]


def compute_trial_objective(tuned_names: set[str], windows: Sequence[WindowScores]) -> float:
    """Return the mean per-user NDCG over `windows` of a trial of the members `tuned_names`.

    Every trial is scored on the same users, so the objective differs only by a constant from the
    paired gain over the current settings. Unlike the gain, it stays valid if a study is extended
    after its best trial was adopted.

    The NDCG is that of the last ranker. With no ranker, each tuned member is represented by
    whichever of itself and its dependents has the largest quota, and their NDCGs are averaged.
    """
    user_ndcgs = [
        _average_models(scores, names)
        for scores in windows
        if (names := _select_objective_models(tuned_names, scores.ndcg))
    ]
    return float(np.concatenate(user_ndcgs).mean())


def compare_trial(
    tuned_names: set[str],
    trial_windows: Sequence[WindowScores],
    current_windows: Sequence[WindowScores],
    user_ids: Sequence[pl.Series],
    challenger_count: int,
) -> TrialComparison:
    """Compare a study's best trial with the current settings, user by user.

    The standard error is clustered by user, since one user's differences in several windows are
    correlated. The bound has a Bonferroni correction, since the trial was selected on these scores.

    Args:
        tuned_names: The names of the tuned members.
        trial_windows: The trial's scores in each window.
        current_windows: The current settings' scores in the same windows.
        user_ids: For each window, the id of each scored user.
        challenger_count: The number of trials from which the best was selected.
    """
    frames = []
    for trial, current, ids in zip(trial_windows, current_windows, user_ids, strict=True):
        if names := _select_objective_models(tuned_names, trial.ndcg.keys() | current.ndcg.keys()):
            current_ndcg = _average_models(current, names)
            gains = _average_models(trial, names) - current_ndcg
            frames.append(pl.DataFrame({"user": ids, "current": current_ndcg, "gain": gains}))
    rows = pl.concat(frames)
    gain = float(rows["gain"].to_numpy().mean())
    residuals = rows.group_by("user", maintain_order=True).agg((pl.col("gain") - gain).sum())
    gain_low = gain - 1  # NDCG lies in [0, 1], so with one user the bound excludes no gain.
    if (degrees_of_freedom := residuals.height - 1) > 0:
        variance = np.square(residuals["gain"].to_numpy()).sum() / rows.height**2
        standard_error = np.sqrt(variance * residuals.height / degrees_of_freedom)
        confidence = 1 - _FALSE_ADOPTION_RATE / max(challenger_count, 1)
        gain_low = gain - float(special.stdtrit(degrees_of_freedom, confidence) * standard_error)
    return TrialComparison(
        current_ndcg=float(rows["current"].to_numpy().mean()),
        gain=gain,
        gain_low=gain_low,
        window_gains=tuple(float(frame["gain"].to_numpy().mean()) for frame in frames),
    )


def _select_objective_models(tuned_names: set[str], scored_names: Collection[str]) -> list[str]:
    classes = load_member_classes()
    ordered_names = [name for name in classes if name in scored_names]
    if rankers := [name for name in ordered_names if classes[name].role == "ranker"]:
        return rankers[-1:]
    selected_names = set()
    for tuned_name in tuned_names:
        if dependents := find_dependents(tuned_name, ordered_names):
            selected_names.add(max(dependents, key=lambda name: classes[name].quota))
    return sorted(selected_names)


def _average_models(scores: WindowScores, names: Sequence[str]) -> np.ndarray:
    """Return each user's mean NDCG over the models `names`. A model with no fit scores zero."""
    total = np.zeros(len(next(iter(scores.ndcg.values()))))
    for name in names:
        total += scores.ndcg.get(name, 0)
    return total / len(names)
