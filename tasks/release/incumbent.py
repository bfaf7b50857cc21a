"""The live release's settings, refitted on the current split as a baseline for the gate.

The live model itself cannot be used, because it was trained on events of the current test window.
It is scored under the current rules, as the candidate is, so a rule's cost is no regression.
"""

from dataclasses import dataclass
from typing import NamedTuple

from nightrec.recmodels.evaluation.selection import WindowScores
from nightrec.tasks.dataset.folds import FitRefs, SplitFutures, wait_for_fits
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.evaluate.scores import submit_scoring
from nightrec.tasks.release.live import LiveRelease
from nightrec.tasks.runtime import CachedFuture, CachedResult, Run, wait_for_result
from nightrec.tasks.train.fits import submit_training


@dataclass(frozen=True)
class Incumbent:
    """The refitted members and their scores on the test window. Both are empty without a refit."""

    fits: FitRefs
    scores: CachedResult[WindowScores] | None


class IncumbentFutures(NamedTuple):
    """The task futures whose results form an `Incumbent`."""

    test: SplitFutures
    scores: CachedFuture[WindowScores]


def submit_incumbent(run: Run, dataset: Dataset, live: LiveRelease) -> IncumbentFutures | None:
    """Submit the refit of `live.incumbent`. Return None without that plan or a test window."""
    if not live.incumbent:
        return None
    plan = live.incumbent.with_required_members([live.member_name])
    test = submit_training(run, dataset, plan, dataset.windows[:-1]).get("test")
    return IncumbentFutures(test, submit_scoring(run, test, dataset.policy)) if test else None


def wait_for_incumbent(futures: IncumbentFutures | None) -> Incumbent:
    """Wait for `futures` and return the `Incumbent`, which is empty if `futures` is None."""
    if not futures:
        return Incumbent({}, None)
    return Incumbent(wait_for_fits(futures.test), wait_for_result(futures.scores))
