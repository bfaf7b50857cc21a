"""The manifest of a release, and the results of nightly runs, tuning studies and backfills.

The field names are stored in releases and printed by `--json`, so they cannot change freely.
"""

import re
from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from nightrec.schemas import layout
from nightrec.schemas.accounting import Accounting, IngestSummary
from nightrec.schemas.checks import Check, Metrics
from nightrec.schemas.documents import VersionedDocument
from nightrec.schemas.errors import NightrecError, RefusedError
from nightrec.schemas.heuristics import Concentration, HeuristicCounts
from nightrec.schemas.refilter import RefilterRecord


def _validate_relative_path(path: str) -> str:
    """Reject a `path` that could resolve outside the release's directory."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", path, re.ASCII):
        raise ValueError(f"{path!r} is not a plain path inside the release")
    return path


ReleaseId = Annotated[str, Field(pattern=f"^{layout.RELEASE_ID}$")]
RelativePath = Annotated[str, AfterValidator(_validate_relative_path)]
Promotion = Literal["gate", "never", "force"]


class Verdict(BaseModel):
    """The gate's decision on a release.

    Attributes:
        against: The live release when the gate was evaluated. A change of the live release
            invalidates the verdict.
    """

    passed: bool
    reason: str
    checks: list[Check]
    against: ReleaseId | None = None


class ModelRecord(BaseModel):
    """The settings, metrics and training status of one model.

    Attributes:
        kind: The member's registered name. None in a release of format 1.
        version: The version of the member's stored fields. None in a release of format 1.
        metrics: Metrics on the test window, which no selection uses.
        validation_ndcg: NDCG on the validation window.
        unbiased: Metrics on `evaluation.unbiased_sample`.
        segments: Test metrics for each segment.
        seconds: The time spent on fitting.
        skipped: If the model was not fitted, the reason for skipping the fit.
        failure: If fitting failed, the cause.
        crashed: Whether that failure may be transient, such as a worker crash.
    """

    kind: str | None = None
    version: int | None = None
    settings: dict[str, Any] = {}
    metrics: Metrics = {}
    validation_ndcg: float | None = None
    unbiased: Metrics = {}
    segments: dict[str, Metrics] = {}
    details: dict[str, Any] = {}
    trained_through: datetime | None = None
    seconds: float = 0.0
    skipped: str | None = None
    failure: str | None = None
    crashed: bool = False


class ShelfRecord(BaseModel):
    """The evaluation of one shelf on the test window.

    Attributes:
        baseline: The name of the baseline that the shelf is compared with.
        cases: The number of test users, orders or items, depending on the shelf's kind.
        k: The rank cutoff of the metrics.
        rules: The effect of each list rule on the shelf's metrics.
    """

    kind: str
    baseline: str
    cases: int = 0
    k: int = 0
    metrics: Metrics = {}
    rules: dict[str, Metrics] = {}


class SessionRecord(BaseModel):
    """The evaluation of the lists for a `history`, on sessions of the test window.

    Attributes:
        model: The key in `models` of the model that ranks those lists.
        choice: Why `model` was selected.
        baseline: The name of the baseline in `metrics`.
        baseline_settings: The baseline's settings, as selected on the validation window.
        cases: The number of test sessions.
        k: The rank cutoff of the metrics.
        metrics: The NDCG of `model` and of the `baseline`, and their `difference` with the bounds
            `low` and `high` of its paired 95% interval. Empty if `cases` is 0.
        fallback_ndcg: NDCG of the non-personalized fallback list on the same sessions.
    """

    model: str
    choice: str
    baseline: str
    baseline_settings: dict[str, float] = {}
    cases: int = 0
    k: int = 0
    metrics: Metrics = {}
    fallback_ndcg: float | None = None


class TuningResult(VersionedDocument):
    """The result of a tuning study.

    Attributes:
        settings: The settings that later runs use: the best trial's if `adopted`, and otherwise the
            previous settings.
        ndcg: The NDCG of `settings`, pooled over the tuning and validation windows.
        gain: The best trial's NDCG minus that of the previous settings, on the same users.
        gain_low: The lower 95% confidence bound of `gain`, corrected for the number of trials. None
            in a result of 0.2.0 or earlier, whose figures are each from one window.
        adopted: Whether `gain_low` is positive, and the best trial gains in each window.
        trials: Each trial's pooled NDCG. None for a pruned or failed trial.
        journal: The location of the study's Optuna journal.
    """

    format_version: int = layout.TUNING_VERSION
    study: str
    as_of: date
    created: datetime
    settings: dict[str, Any]
    ndcg: float
    gain: float = 0.0
    gain_low: float | None = None
    adopted: bool = Field(default_factory=lambda fields: fields["gain"] > 0)
    trials: list[float | None]
    journal: str

    def format_summary(self) -> str:
        """Describe the best trial, its gain, and whether its settings were adopted."""
        scores = [score or 0 for score in self.trials]
        best_index = scores.index(max(scores)) if scores else 0
        decision = "is now in use" if self.adopted else "is not kept, so the settings are unchanged"
        bound = "" if self.gain_low is None else f" (95% lower bound {self.gain_low:+.4f})"
        if not self.adopted and self.gain_low is not None and self.gain_low > 0:
            bound += " but does not gain in every window"
        return (
            f"Trial {best_index + 1} was the best of {len(self.trials)}. "
            f"It gains {self.gain:+.4f} NDCG over the previous settings{bound}, and {decision}. "
            f"NDCG before the test window is {self.ndcg:.4f}."
        )


class ReleaseInputs(BaseModel):
    """The inputs that determine a release's lists.

    Attributes:
        key: A digest of the inputs, which is the run's idempotency key.
        events: The number of events. `users` and `items` are counts too.
        snapshots: The snapshot that was used of each attribute table.
        late_snapshots: The tables that had no snapshot yet at the run's date, and use a later
            snapshot.
        unfit_values: For each column such as `items.price`, the number of values that do not fit
            its type and are treated as null. Columns with none are omitted.
        context_columns: The `logs.context` of the release's rules. None in formats 1 and 2.
        parent: The release that the final fits were warm-started from.
    """

    key: str
    events: int
    events_digest: str
    users: int
    items: int
    newest_event: datetime | None = None
    snapshots: dict[str, str] = {}
    late_snapshots: list[str] = []
    unfit_values: dict[str, int] = {}
    context_columns: tuple[str, ...] | None = None
    config: dict[str, Any]
    tuning: TuningResult | None = None
    parent: str | None = None


class SplitRecord(BaseModel):
    """The split of the events into evaluation windows.

    Attributes:
        kind: `"time"` for walk-forward validation, and `"random"` for a log without times.
        cutoffs: The instants between the windows.
        cold_users: The number of users in the test window who have no earlier events.
    """

    kind: Literal["time", "random"]
    window_days: float
    cutoffs: list[datetime]
    test_users: int
    cold_users: int


class TrackEntry(BaseModel):
    """The accuracy of a release's lists on the events of one serving interval.

    Attributes:
        days: The length of the interval.
        users: The number of users who were evaluated.
        fallback_ndcg: NDCG of the release's non-personalized fallback list on the same events.
        since: The start of the interval. None in format 1, which also evaluated releases that
            were never live.
        finished: Whether the interval has ended.
    """

    release: str
    as_of: date
    model: str
    days: float
    users: int
    ndcg: float
    fallback_ndcg: float
    since: datetime | None = None
    finished: bool = True


class TaskTiming(BaseModel):
    """The duration and peak memory of one task, and whether its result came from the cache."""

    name: str
    seconds: float
    peak_mb: float
    reused: bool = False


class Manifest(VersionedDocument):
    """A release's metadata. The manifest is written last, and marks the release as complete.

    Attributes:
        accounting: The counts of the rows that were ingested since the previous run.
        intake: Per-file, per-reason and per-table row counts of the same ingests.
        track_record: The accuracy of earlier releases while they were live.
        published_model: The key in `models` of the model that produced the lists.
        baseline: The key in `models` of the highest-scoring baseline model on the test window.
        choice: Why `published_model` was selected.
        rules: The effect of each list rule on the main list's test metrics.
        sessions: The test of the lists for a `history`. None with no session model or no test
            window.
        heuristics: What each heuristic excluded or down-weighted. None before format 3.
        concentration: The concentration of the users' `lists` and of the `fallback`.
        users_without_list: The number of known users who have no row in the main list.
        refilter: How the release was derived from another. None for a release that was trained.
        steps: The timing of each task.
        versions: The versions of the packages that built the release.
        checksums: The SHA-256 of every other file of the release.
    """

    format_version: int = layout.RELEASE_VERSION
    verdict: Verdict
    inputs: ReleaseInputs
    accounting: Accounting
    intake: IngestSummary = IngestSummary()
    data_checks: list[Check] = []
    track_record: list[TrackEntry] = []
    id: ReleaseId
    as_of: date
    created: datetime
    published_model: str
    baseline: str = "trending"
    choice: str
    models: dict[str, ModelRecord]
    rules: dict[str, Metrics] = {}
    shelves: dict[str, ShelfRecord] = {}
    sessions: SessionRecord | None = None
    heuristics: HeuristicCounts | None = None
    concentration: dict[str, Concentration] = {}
    split: SplitRecord
    users_without_list: int = 0
    refilter: RefilterRecord | None = None
    notes: list[str] = []
    steps: list[TaskTiming] = []
    versions: dict[str, str]
    checksums: dict[RelativePath, str]


class RefilterOutcome(BaseModel):
    """The result of applying the newest tables to a release.

    Attributes:
        status: `"unchanged"` means that no row would change. Only an automatic refilter reports
            `"failed"`, since the `refilter` command raises instead.
        release: The id of the refilter, which equals `previous` unless a row changed.
        previous: The id of the release that the tables were applied to.
        message: The result, and any table that could not be used. Empty if there is neither.
    """

    status: Literal["refiltered", "unchanged", "failed"]
    release: ReleaseId
    previous: ReleaseId
    message: str = ""


class Outcome(BaseModel):
    """The result of a nightly run.

    Attributes:
        status: `"held"` means that the release is complete and passed the gate, but is not live.
        location: The path or URL of the release.
        missed: The scheduled dates since the previous release that have no release.
        refilter: The result of applying the newest tables to the release that is live after the
            run. None if they were not applied.
    """

    status: Literal["published", "nothing_new", "held", "refused"]
    message: str
    location: str
    manifest: Manifest
    missed: list[date] = []
    refilter: RefilterOutcome | None = None

    def with_refilter(self, refilter: RefilterOutcome | None) -> Outcome:
        """Return a copy that has `refilter`, and its message appended. None changes nothing."""
        if refilter is None:
            return self
        message = f"{self.message} {refilter.message}".strip()
        return self.model_copy(update={"refilter": refilter, "message": message})


class SavedModelManifest(VersionedDocument):
    """The manifest that `Recommender.save` writes, with fewer fields than a release's."""

    format_version: int = layout.RELEASE_VERSION
    models: dict[str, ModelRecord]
    sessions: SessionRecord | None = None
    checksums: dict[RelativePath, str]


class DateResult(BaseModel):
    """The result of a backfill for one date.

    Attributes:
        status: `"skipped"` means that the date already had a release that passed the gate.
        ndcg: The published model's NDCG on the test window.
        message: The cause of a refusal or a failure.
    """

    as_of: date
    status: Literal["built", "skipped", "refused", "failed"]
    exit_code: int = 0
    release: str | None = None
    model: str | None = None
    ndcg: float | None = None
    message: str = ""

    @classmethod
    def from_manifest(cls, manifest: Manifest, is_new: bool) -> DateResult:
        """Create the result for a date with a release, which this backfill built if `is_new`."""
        result = cls(
            as_of=manifest.as_of,
            status="built" if is_new else "skipped",
            release=manifest.id,
            model=manifest.published_model,
            ndcg=manifest.models[manifest.published_model].metrics.get("ndcg"),
        )
        if not manifest.verdict.passed:
            result.status = "refused"
            result.exit_code = RefusedError.exit_code
            result.message = manifest.verdict.reason
        return result

    @classmethod
    def from_failure(cls, as_of: date, cause: object) -> DateResult:
        """Create the result for a date whose run failed with `cause`, an error or a message."""
        exit_code = getattr(cause, "exit_code", NightrecError.exit_code)
        return cls(as_of=as_of, status="failed", exit_code=exit_code, message=str(cause))
