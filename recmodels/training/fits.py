"""Fitting one member at one cutoff, and gathering evidence from one window.

Most failures are returned as values, so that they can be cached and the run can continue.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

import polars as pl
from pydantic import PlainValidator

from nightrec.recmodels.data import Fold, Window, lookup_indices
from nightrec.recmodels.kernels.compute import Compute
from nightrec.recmodels.members import Context, IndexMapping, Member, Request
from nightrec.recmodels.members.base import WindowObserver
from nightrec.recmodels.members.ranker import probe_features
from nightrec.recmodels.members.registry import restore_member
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.training.screening import find_screening_reason
from nightrec.schemas import ConfigError, NightrecError, Section, TooLittleDataError
from nightrec.schemas.errors import CrashError

_logger = logging.getLogger("nightrec.train")


class _PrunedError(NightrecError):
    """Raised to abort a tuning trial's fit when its validation loss exceeds the threshold."""


@dataclass(frozen=True)
class FitFailure:
    """The category and reason of a member's unsuccessful fit.

    Attributes:
        kind: `dropped` for insufficient data, `skipped` by screening, `pruned` in tuning, `failed`
            for an expected error, or `crashed`. Only a crash is non-deterministic, for example
            an out-of-memory error.
        reason: A note for the user. Empty if no note is needed.
    """

    kind: Literal["dropped", "skipped", "pruned", "failed", "crashed"]
    reason: str

    @classmethod
    def from_error(cls, error: Exception) -> FitFailure:
        """Classify `error`. A crash is logged without its message, which may contain user ids."""
        if isinstance(error, _PrunedError):
            return cls("pruned", str(error))
        if isinstance(error, TooLittleDataError):
            return cls("dropped", str(error))
        if isinstance(error, NightrecError):
            return cls("failed", str(error))
        crash = CrashError.from_exception(error)
        _logger.warning("A member crashed. %s\n%s", crash, crash.frames)
        return cls("crashed", str(crash))


@dataclass(frozen=True)
class FitJob:
    """The specification of one fit.

    Attributes:
        member_class: The member class.
        settings: An instance of `member_class.Settings`.
        window: The window that starts at the fit's cutoff.
        seed: The seed for all random draws.
        pruning_thresholds: For each validation check in turn, the best loss above which the fit is
            pruned.
    """

    member_class: type[Member]
    settings: Section
    window: Window
    seed: int
    pruning_thresholds: tuple[float, ...] = ()

    @property
    def is_chained(self) -> bool:
        """Whether the fit may depend on its stage and on the previous fit."""
        return self.member_class.role in ("ranker", "session")

    def get_warm_start[AnyFit](self, previous: AnyFit) -> AnyFit | None:
        """Return `previous`, the fit at the previous cutoff, if `is_chained`, else None."""
        return previous if self.is_chained else None


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of fitting a member at one cutoff.

    Attributes:
        member: The fitted member, or None.
        failure: The cause if `member` is None, which propagates to the later cutoffs.
        ids: The fold's user ids and item ids, if a later fit can warm-start from this fit.
        losses: The validation loss at each check.
        seconds: The wall-clock duration.
    """

    member: Annotated[Member, PlainValidator(restore_member)] | None = None
    failure: FitFailure | None = None
    ids: tuple[pl.Series, pl.Series] | None = None
    losses: list[float] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class Evidence:
    """The training rows that an observer collected from one window, or its failure.

    Attributes:
        rows: The output of `observe`, for all blocks of users.
        failure: The error that `observe` raised, which fails each fit that needs this evidence.
    """

    rows: pl.DataFrame
    failure: FitFailure | None = None


Fits = Mapping[str, Fit]


def get_fitted_members(fits: Fits) -> dict[str, Member]:
    """Return the members of the successful `fits`, by name."""
    return {name: fit.member for name, fit in fits.items() if fit.member}


def fit_member(
    job: FitJob,
    fold: Fold,
    upstream: Fits,
    previous: Fit | None,
    evidence: Sequence[Evidence],
    screenings: Sequence[Evidence] = (),
    *,
    compute: Compute,
) -> Fit:
    """Fit the member of `job` with `run_fit`, unless `get_skip_reason` returns a failure."""
    if failure := get_skip_reason(job, previous, screenings):
        return Fit(failure=failure)
    return run_fit(job, fold, upstream, evidence, job.get_warm_start(previous), compute=compute)


def get_skip_reason(
    job: FitJob, previous: Fit | None, screenings: Sequence[Evidence]
) -> FitFailure | None:
    """Return the failure that skips `job`, based on `previous` and `screenings`, or None.

    Args:
        job: The specification of the fit.
        previous: The same member's fit at the previous cutoff.
        screenings: The output of `Screening.observe` for the training windows.
    """
    if previous and previous.failure:
        # A member that had too little data for the tuning window may have enough for the next.
        is_retried = previous.failure.kind == "dropped" and job.window.stage == "validation"
        if not is_retried:
            return previous.failure
    reason = find_screening_reason(
        job.member_class.name, [screening.rows for screening in screenings]
    )
    return FitFailure("skipped", reason) if reason else None


def run_fit(
    job: FitJob,
    fold: Fold,
    upstream: Fits,
    evidence: Sequence[Evidence],
    warm_start: Fit | None,
    *,
    compute: Compute,
) -> Fit:
    """Fit the member of `job` on `fold`, excluding bot users.

    Args:
        job: The member class and its settings.
        fold: The data before the cutoff.
        upstream: The fits at this cutoff that the member depends on.
        evidence: The member's observations of each earlier window.
        warm_start: An earlier fit of the member to start from.
        compute: The threads and the device.

    Returns:
        The fitted member, or the failure of a member that is not essential.

    Raises:
        ConfigError: If the member's `fit` raises `ConfigError`.
        Exception: Any error of an essential member.
    """
    member_class = job.member_class
    start_time = time.perf_counter()
    if failure := _find_input_failure(member_class, upstream, evidence):
        return Fit(failure=failure)
    ids = (fold.users.ids, fold.catalogue.ids)
    losses: list[float] = []

    def record_loss(loss: float) -> None:
        check_index = len(losses)
        losses.append(loss)
        if (
            check_index < len(job.pruning_thresholds)
            and min(losses) > job.pruning_thresholds[check_index]
        ):
            raise _PrunedError

    try:
        context = Context(
            stage=job.window.stage,
            seed=job.seed,
            compute=compute,
            upstream=get_fitted_members(upstream),
            start=_reindex_warm_start(warm_start, *ids),
            evidence=[window.rows for window in evidence],
            on_check=record_loss,
        )
        member = member_class.fit(fold.without_bots, job.settings, context)
        fit = Fit(member, ids=ids if member_class.supports_warm_start() else None)
    except Exception as error:
        if member_class.essential or isinstance(error, ConfigError):
            raise
        fit = Fit(failure=FitFailure.from_error(error))
    return replace(fit, losses=losses, seconds=time.perf_counter() - start_time)


def describe_ranker_inputs(fold: Fold, upstream: Fits) -> list[object] | None:
    """Return a cache key for the inputs that a ranker's fit reads from `fold` and `upstream`.

    The key consists of the feature schema and the upstream failures, which rarely change.

    Returns:
        None if the features cannot be computed.
    """
    try:
        probe = probe_features(fold.without_bots, get_fitted_members(upstream))
        dtypes = probe.frame.schema
    except Exception:  # The fit will raise the same error, and record it.
        return None
    schema = [
        (feature.name, str(dtypes[feature.name]), feature.is_monotonic, feature.is_prior)
        for feature in probe.all_features
    ]
    return [schema, {name: fit.failure for name, fit in upstream.items()}]


def observe_window(
    observer: type[WindowObserver], holdout: Holdout, fits: Fits, compute: Compute
) -> Evidence:
    """Call `observer.observe` on each block of the users of `holdout`.

    Args:
        observer: A member class, or `Screening`.
        holdout: The window's users and ground truth.
        fits: The fits at the start of the window that the observer reads.
        compute: The thread budget.

    Returns:
        The evidence, which is empty if a member in `observer.needs` has no fit.
    """
    request = Request(holdout.fold, holdout.rules, get_fitted_members(fits))
    truth = holdout.truth
    if not set(observer.needs) <= request.members.keys():
        return Evidence(pl.DataFrame())
    try:
        blocks = request.map_blocks(
            lambda block, rows: observer.observe(block, truth.take(rows)), compute
        )
        return Evidence(pl.concat(blocks))
    except Exception as error:
        return Evidence(pl.DataFrame(), FitFailure.from_error(error))


def _find_input_failure(
    member_class: type[Member], upstream: Fits, evidence: Sequence[Evidence]
) -> FitFailure | None:
    """Return the failure that `member_class` inherits from `upstream` or `evidence`, or None."""
    name = member_class.name
    for dependency in member_class.needs:
        if upstream[dependency].member:
            continue
        cause = upstream[dependency].failure
        if cause and cause.kind == "skipped":
            return FitFailure("skipped", f"{name} is skipped, since {dependency} is.")
        if member_class.automatic:  # The config did not request it, so it needs no note.
            return FitFailure("dropped", "")
        return FitFailure("dropped", f"{name} is dropped, since {dependency} is.")

    failures = [
        fit.failure for fit in upstream.values() if fit.failure and fit.failure.kind == "pruned"
    ]
    failures += [window.failure for window in evidence if window.failure]
    if not failures:
        return None
    if member_class.essential:
        raise NightrecError(f"Every list needs {name}, which failed. {failures[0].reason}")
    return failures[0]


def _reindex_warm_start(fit: Fit | None, user_ids: pl.Series, item_ids: pl.Series) -> Member | None:
    if not (fit and fit.member and fit.ids):
        return None
    earlier_user_ids, earlier_item_ids = fit.ids
    mapping = IndexMapping(
        users=lookup_indices(earlier_user_ids, user_ids),
        items=lookup_indices(earlier_item_ids, item_ids),
    )
    return fit.member.carried(mapping)
