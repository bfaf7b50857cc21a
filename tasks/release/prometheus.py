"""Formatting a store's health as Prometheus metrics."""

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from nightrec.tasks.release.health import Health

_SECONDS_PER_DAY = 86_400


def format_prometheus(health: Health, store: str) -> str:
    """Return `health` in Prometheus's text format. A gauge with an unknown value has no sample.

    Args:
        health: The result of `check_health`.
        store: The store's location, which becomes the `store` label of every sample.
    """
    registry = CollectorRegistry()

    def create_gauge(name: str, description: str, *label_names: str) -> Gauge:
        return Gauge(f"nightrec_{name}", description, ["store", *label_names], registry=registry)

    def set_gauge(name: str, description: str, value: float | None) -> None:
        gauge = create_gauge(name, description)
        if value is not None:
            gauge.labels(store).set(value)

    set_gauge("healthy", "1 if `nightrec status` finds no problem.", health.healthy)
    set_gauge(
        "release_age_seconds",
        "The time since the live release's cutoff.",
        _convert_days_to_seconds(health.age_days),
    )
    set_gauge(
        "newest_event_age_seconds",
        "The time since the newest event in the live release.",
        _convert_days_to_seconds(health.newest_event_days),
    )
    set_gauge("pinned", "1 while a rollback pins the live release.", health.pinned)
    set_gauge(
        "missed_dates",
        "The number of scheduled dates just before the live release that have no release.",
        len(health.missed),
    )
    set_gauge("test_ndcg", "The live model's NDCG on its test window.", health.ndcg)
    set_gauge(
        "erasure_unfinished",
        "1 while an erasure is in progress or interrupted.",
        health.erasure_unfinished,
    )
    release_gauge = create_gauge("release_info", "The id of the live release.", "release")
    if health.release:
        release_gauge.labels(store, health.release).set(1)
    export_gauge = create_gauge("export_current", "1 if the export has the live release.", "export")
    for name, is_current in health.exports.items():
        export_gauge.labels(store, name).set(is_current)
    return generate_latest(registry).decode()


def _convert_days_to_seconds(days: float | None) -> float | None:
    return None if days is None else days * _SECONDS_PER_DAY
