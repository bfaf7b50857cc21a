"""The first argument of every task: the run's config, store and date."""

from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from typing import Any, Self

from nightrec.recmodels.kernels.compute import Compute
from nightrec.recmodels.training import plan
from nightrec.schemas import Config, ConfigError, DataError, dates
from nightrec.schemas.hints import HintRenderer
from nightrec.tasks.event_store import EventStore
from nightrec.tasks.store import Store, open_store


@dataclass(frozen=True)
class Run:
    """The config, date and store of a flow run.

    Attributes:
        config: The project's config, with the flow's parameters applied.
        as_of: The run uses only events before this date, in the config's time zone.
        ends_mid_day: Whether `as_of` follows the last stored event, whose day may be incomplete.
        hints: Renders remedies for the interface that started the run.
    """

    config: Config
    as_of: date = date.min
    ends_mid_day: bool = False
    hints: HintRenderer = field(default_factory=HintRenderer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the run without its store connection."""
        return Run, (self.config, self.as_of, self.ends_mid_day, self.hints)

    @cached_property
    def store(self) -> Store:
        """The project's store."""
        return open_store(self.config.store)

    @cached_property
    def compute(self) -> Compute:
        """The run's total thread budget and its compute device."""
        return Compute(self.config.compute.threads, self.config.compute.device)

    @property
    def task_compute(self) -> Compute:
        """The compute settings of one task: half of the run's threads, so two tasks can overlap.

        Results depend on the thread count, so the count is independent of the number of running
        tasks.
        """
        return Compute(max(1, self.compute.threads // 2), self.compute.device)

    @property
    def cutoff(self) -> datetime:
        """The midnight at which `as_of` starts in `config.timezone`."""
        return dates.get_day_start(self.as_of, self.config.timezone)

    def with_date(self, as_of: str | date) -> Self:
        """Return a copy of the run with the date `as_of`.

        Args:
            as_of: A date, or "latest" for the day after the last stored event, ignoring future and
                isolated events.

        Raises:
            ConfigError: If `as_of` is not a date, or is later than tomorrow.
            DataError: If `as_of` is "latest" and the store has no event up to today.
        """
        timezone = self.config.timezone
        today = dates.to_local_date(datetime.now(UTC), timezone)
        tomorrow = today + timedelta(days=1)
        if as_of != dates.LATEST:
            day = dates.parse_day(as_of)
            if day > tomorrow:
                raise ConfigError(
                    f"{day} is in the future.", hint=f"Give {tomorrow} or an earlier date."
                )
            return replace(self, as_of=day)
        if not self.config.logs.time:
            return replace(self, as_of=today)
        last_event_time = EventStore.open(self.store).find_last_regular_event_time(
            dates.get_day_start(tomorrow, timezone)
        )
        if not last_event_time:
            raise DataError(
                "The store holds no event up to today.", hint="Check [logs] and its times."
            )
        last_event_day = dates.to_local_date(last_event_time, timezone)
        return replace(self, as_of=last_event_day + timedelta(days=1), ends_mid_day=True)

    def with_models(self, models: str) -> Self:
        """Return a copy restricted to the comma-separated members in `models`, unless blank.

        Raises:
            ConfigError: If a name, or any setting under [models], is invalid.
        """
        config = self.config.model_copy(update={"models": plan.select_models(self.config, models)})
        plan.TrainingPlan.from_config(config)
        return replace(self, config=config)
