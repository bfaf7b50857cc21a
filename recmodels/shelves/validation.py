"""The check, before training, that a log has the events that each shelf is built from."""

from nightrec.recmodels.data import EventLog
from nightrec.recmodels.shelves.event_types import match_event_types
from nightrec.recmodels.shelves.registry import SHELF_CLASSES
from nightrec.schemas import ConfigError, ModelConfig
from nightrec.schemas.config_file import suggest_name

_SESSION_SAMPLE_EVENTS = 100_000


def check_shelf_inputs(config: ModelConfig, log: EventLog) -> None:
    """Check each shelf of `config` against `log`.

    A type in `events.weights` may be absent from the log, if the shelf has another that is present.

    Raises:
        ConfigError: If one of a shelf's `events` is unknown, no positive event has one of those
            types, or a shelf needs sessions and the log has none.
    """
    known_types = {*log.event_type_names, *map(str.lower, config.events.weights)}
    for name, shelf in config.shelves.items():
        if shelf.event_types:
            _check_event_types(f"shelves.{name}.events", shelf.event_types, known_types, log)
        if SHELF_CLASSES[shelf.kind].needs_sessions and not _has_sessions(log):
            raise ConfigError(
                f'shelves.{name} is of kind "{shelf.kind}", but the log has no sessions: its times '
                "are missing or are dates, or they do not order the events of a visit.",
                hint='Set logs.time to a column with the time of day, or use the kind "together".',
            )


def _check_event_types(
    key: str, event_types: list[str], known_types: set[str], log: EventLog
) -> None:
    for event_type in event_types:
        if event_type not in known_types:
            raise ConfigError(
                f"{key} names `{event_type}`, but no event has that type."
                f"{suggest_name(event_type, sorted(known_types))}",
                hint="Use the values of the column in logs.event.",
            )
    if not log.strength[match_event_types(log.users, event_types)].any():
        raise ConfigError(
            f"{key} names {', '.join(event_types)}, but the log has no positive event of such a "
            "type.",
            hint="Name a type that the log has, or remove the shelf.",
        )


def _has_sessions(log: EventLog) -> bool:
    sample = log.users.sample(_SESSION_SAMPLE_EVENTS, seed=0)
    return log.has_timestamps and sample.sessions.has_event_order
