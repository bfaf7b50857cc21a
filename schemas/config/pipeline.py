"""`Config`, and the sections that only the pipeline reads."""

from datetime import date, timedelta
from typing import Self, override

from pydantic import Field, model_validator

from nightrec.schemas.config.inputs import ItemsConfig, LogsConfig, UsersConfig
from nightrec.schemas.config.model import MAX_NAMED_SECTIONS, SectionName
from nightrec.schemas.config.recommender import RecommenderConfig
from nightrec.schemas.section import Fraction, Names, Section
from nightrec.schemas.sources import ExportConfig, Location

_DAYS_PER_WEEK = 7
_MAX_TRAINING_STEP_DAYS = 28


class ChecksConfig(Section):
    """The `[checks]` section: the thresholds of the data checks."""

    enabled: bool = True
    """Whether the data checks run."""
    max_silence_days: float = Field(2.0, gt=0)
    """The maximum number of full days without an event."""
    min_volume: Fraction = 0.25
    """The minimum of a day's (user, item) pairs, active users and users of each event type, as a
    fraction of the baseline count for its weekday."""
    max_drift: Fraction = 0.5
    """The maximum relative drop, from its baseline, in each fraction that the data checks
    monitor: known ids, popular items, repeats, sessions, item pairs and id spellings."""
    max_table_loss: Fraction = 0.3
    """The maximum relative shrinkage of the item or user table since its last valid snapshot."""


class GateConfig(Section):
    """The `[gate]` section: the thresholds that a release must meet to go live."""

    margin: Fraction = 0.1
    """A release is refused if its relative NDCG loss in a comparison significantly exceeds this."""
    min_coverage: Fraction = 0.25
    """The minimum item coverage of the final lists, as a fraction of that of the tested lists."""
    max_churn: Fraction = 0.95
    """The maximum fraction of listed items that are new since the live release."""


class TuningConfig(Section):
    """The `[tuning]` section: the scope and budget of hyperparameter search."""

    models: Names = ()
    """The members to tune jointly. By default, all members in use except the dual GCN."""
    trials: int = Field(30, ge=1, le=10_000)
    """The number of trials in a study."""
    parallel: int = Field(2, ge=1, le=256)
    """The number of trials that run concurrently."""
    max_minutes: float = Field(240.0, gt=0, le=100_000)
    """The time budget of a study, after which no new trial starts."""


class ScheduleConfig(Section):
    """The `[schedule]` section: schedules, alerts and the retention of releases."""

    nightly: str = "0 2 * * *"
    """The cron expression on which `serve` starts the nightly run. `""` disables it."""
    tuning: str = ""
    """The cron expression on which `serve` starts tuning, such as `"0 12 * * 0"` for weekly."""
    notify: str | None = Field(None, pattern=r"^[a-z0-9-]+/[a-z0-9-]+$")
    """The Prefect notification block for alerts, such as `"slack-webhook/on-call"`."""
    max_age_days: float = Field(2.0, gt=0)
    """The maximum age of the live release, beyond which `status` fails."""
    keep_days: float = Field(30.0, ge=0)
    """The retention period of a release, counted from when it was built."""
    keep_releases: int = Field(5, ge=1)
    """The number of newest releases that are kept regardless of their age."""


class ComputeConfig(Section):
    """The `[compute]` section: the resources that a run may use."""

    threads: int | None = Field(None, ge=1, le=1024)
    """The thread budget of all libraries, by default the available CPUs. Each fit gets half."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    """The torch device: `"cpu"`, `"cuda"` or `"cuda:1"`. `"auto"` selects a usable GPU, if any."""
    dask: str | None = Field(None, pattern=r"^(tcp|tls)://[^@]+$")
    """The address of a Dask scheduler, whose workers then run the compute-intensive tasks."""
    memory_gb: float | None = Field(None, gt=0)
    """The memory limit, by default the machine's. A run that would need more is rejected."""
    max_minutes: float = Field(360.0, gt=0, le=100_000)
    """The timeout of a run."""


class RetentionConfig(Section):
    """The `[retention]` section: how long events are stored."""

    events_days: int | None = Field(None, ge=1, le=36_500)
    """The retention period of events. If it is unset, no event expires."""

    def get_first_retained_day(self, as_of: date | None) -> date | None:
        """Return the oldest day retained at `as_of`, or None without `as_of` or `events_days`."""
        if not as_of or not self.events_days:
            return None
        return as_of - timedelta(self.events_days)

    def get_first_training_day(self, as_of: date) -> date | None:
        """Return the first day of the training data for `as_of`, or None if no event expires.

        A change of this day invalidates every cached fit. The result is therefore the first
        retained day rounded up to a multiple of 1 to 28 days, and advances in steps ahead of the
        expiry.
        """
        first_kept_day = self.get_first_retained_day(as_of)
        if not first_kept_day:
            return None
        retention_days = (as_of - first_kept_day).days
        # A tenth of the period, from one to four weeks, but at most a quarter of a short period.
        step_days = max(
            min(retention_days // 10, _MAX_TRAINING_STEP_DAYS),
            min(retention_days // 4, _DAYS_PER_WEEK),
            1,
        )
        return first_kept_day + timedelta(-first_kept_day.toordinal() % step_days)


class ErasureConfig(Section):
    """The `[erasure]` section: where user ids occur outside the user column."""

    user_columns: Names | None = None
    """Other columns of user ids. By default, those with names like `seller` or `referred_by`."""


class ReportConfig(Section):
    """The `[report]` section: optional content of a release's report."""

    sample_users: int = Field(0, ge=0, le=50)
    """The number of real users whose ids, histories and lists the report shows."""


class Config(RecommenderConfig):
    """A complete config file: a `RecommenderConfig`, its sources, and the pipeline's settings."""

    store: Location = Field("store", validate_default=True)
    """The location of the store: a local directory, or `s3://bucket/prefix`."""
    logs: LogsConfig = Field(...)
    """The interaction log."""
    items: ItemsConfig | None = None
    """An optional table of item attributes, with one row per item."""
    users: UsersConfig | None = None
    """An optional table of user attributes, with one row per user."""
    checks: ChecksConfig = ChecksConfig()
    """The thresholds of the data checks, which run before training."""
    gate: GateConfig = GateConfig()
    """The thresholds that a release must meet to go live."""
    tuning: TuningConfig = TuningConfig()
    """The hyperparameter search."""
    schedule: ScheduleConfig = ScheduleConfig()
    """The schedules, the alerts, and the retention of releases."""
    compute: ComputeConfig = ComputeConfig()
    """The resource limits of a run."""
    report: ReportConfig = ReportConfig()
    """The optional content of each release's report."""
    retention: RetentionConfig = RetentionConfig()
    """The retention of events."""
    erasure: ErasureConfig = ErasureConfig()
    """The columns that `forget` searches for a user's id, besides the user column."""
    exports: dict[SectionName, ExportConfig] = Field({}, max_length=MAX_NAMED_SECTIONS)
    """The databases to which the live lists are exported."""

    @property
    @override
    def user_table(self) -> UsersConfig | None:
        """The `[users]` section if it describes a table, and not only `defaults`."""
        return self.users if super().user_table else None

    @model_validator(mode="after")
    def _validate_retention(self) -> Self:
        if self.retention.events_days and not self.logs.time:
            raise ValueError("retention.events_days needs logs.time")
        return self
