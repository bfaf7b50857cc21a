"""Tests of the data checks: fault detection, false alarms and the scope of acceptances."""

import json
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from harness.projects import Project, get_small_shop
from nightrec.recmodels.data import EventLog
from nightrec.schemas import layout
from nightrec.schemas.checks import Check, CheckKind
from nightrec.schemas.errors import ConfigError, DataError
from nightrec.tasks.data_checks import daily_log
from nightrec.tasks.data_checks.tasks import check_data
from nightrec.tasks.dataset.capacity import read_cgroup_limits
from nightrec.tasks.event_store import EventStore
from nightrec.tasks.maintenance.replace import replace_period
from tests.tasks.data_checks.nights import ITEM, ONSET, TIME, USER, inject_fault, simulate_nights

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EVENT = pl.col("event")
ITEM_IDS = get_small_shop()[0].item_ids
FAULTS = {
    "volume": lambda rows: rows.gather_every(10),
    "item ids": lambda rows: rows.with_columns(ITEM.str.to_uppercase()),
    "user ids": lambda rows: rows.with_columns(USER + ".0"),
    "known users": lambda rows: rows.with_columns(USER + "x"),
    "known items": lambda rows: rows.with_columns(ITEM + "x"),
    "popular items": lambda rows: rows.with_columns(ITEM.replace(ITEM_IDS, ITEM_IDS.shuffle(0))),
    "sessions": lambda rows: rows.with_columns(USER.shuffle(0)),
}
TYPED_CONFIG = {
    "logs": {"event": "event", "quantity": "quantity"},
    "events": {"weights": {"view": 1, "purchase": 5}},
}


def add_event_types(events):
    """Label every fifth row of `events` as a purchase, and the other rows as views."""
    is_purchase = pl.int_range(pl.len()) % 5 == 0
    event_type = pl.when(is_purchase).then(pl.lit("Purchase")).otherwise(pl.lit("view"))
    return events.with_columns(event=event_type, quantity=1)


def select_days(start, end):
    """Return a function that keeps the events from `start` until `end` days after `ONSET`."""
    is_selected = TIME.is_between(ONSET + timedelta(start), ONSET + timedelta(end), "left")
    return lambda events: events.filter(is_selected)


def create_typed_shop(directory, fault):
    def change_events(events):
        return inject_fault(fault)(add_event_types(select_days(-21, 3)(events)))

    return Project.create_shop(directory, change=change_events, **TYPED_CONFIG)


def run_checks(project, offset, accept=False):
    """Run `check_data` as of `offset` days after `ONSET`, and return the error message or ""."""
    try:
        check_data.function(*project.load_dataset(ONSET.date() + timedelta(offset)), accept)
    except DataError as error:
        return str(error)
    return ""


def generate_stationary_events(seed, users_per_day, item_count, day_count=90):
    """Return events with i.i.d. uniform users and items for the `day_count` days before `ONSET`."""
    generator = np.random.default_rng(seed)
    row_count = 2 * users_per_day * day_count
    seconds = pl.Series(generator.integers(1, day_count * 86_400, row_count))
    return pl.select(
        user=pl.Series(generator.integers(5 * users_per_day, size=row_count)).cast(pl.String),
        item=pl.Series(generator.integers(item_count, size=row_count)).cast(pl.String),
        time=ONSET - pl.duration(seconds=pl.lit(seconds)),
    )


@pytest.mark.parametrize("check_name", FAULTS)
def test_fault_fails_every_run_until_accepted(check_name):
    events = inject_fault(FAULTS[check_name])(get_small_shop()[1])

    failed_checks = simulate_nights(events, range(23), accepted_offsets=[9])

    assert list(failed_checks) == list(range(1, 10))
    assert check_name in failed_checks[2]


@pytest.mark.parametrize("check_name", ["item ids", "user ids", "known items", "volume"])
def test_acceptance_in_the_first_failing_run_covers_dependent_checks(check_name):
    events = inject_fault(FAULTS[check_name])(get_small_shop()[1])

    assert list(simulate_nights(events, range(23), accepted_offsets=[1])) == [1]


@pytest.mark.parametrize(
    ("fault", "check_name"),
    [
        pytest.param(lambda rows: rows.with_columns(EVENT + "_v2"), "volume", id="types renamed"),
        pytest.param(lambda rows: rows.with_columns(quantity=-1), "volume", id="negative"),
        pytest.param(lambda rows: rows.with_columns(USER.first()), "active users", id="one user"),
        pytest.param(
            lambda rows: rows.filter(EVENT == "view"), "purchase: volume", id="type stops"
        ),
        pytest.param(FAULTS["sessions"], "sessions", id="users shuffled"),
    ],
)
def test_fault_in_training_events_fails_the_matching_check(tmp_path, fault, check_name):
    project = create_typed_shop(tmp_path, fault)

    assert not run_checks(project, 0)
    assert f'The check "{check_name}" failed' in run_checks(project, 1)


def test_id_change_starting_within_a_day_is_detected():
    events = inject_fault(FAULTS["known items"], start=0.6)(get_small_shop()[1])

    assert "known items" in simulate_nights(events, range(3))[2]


def test_anomalous_day_in_a_short_log_does_not_disable_a_check():
    def shuffle_some_users(rows):
        return pl.concat([rows.head(-110), FAULTS["sessions"](rows.tail(110))])

    events = get_small_shop()[1].filter(ONSET - timedelta(12) <= TIME)
    events = inject_fault(shuffle_some_users, start=-8, day_count=1)(events)

    failed_checks = simulate_nights(inject_fault(FAULTS["sessions"])(events), range(-10, 2))

    assert list(failed_checks) == [1]
    assert "sessions" in failed_checks[1]


def test_missing_unweighted_event_type_raises_no_alarm(tmp_path):
    project = create_typed_shop(tmp_path, lambda rows: rows.filter(EVENT == "view"))
    project.configure(events={"weights": {"view": 1}})

    assert not run_checks(project, 3)


def test_missing_reversals_raise_an_alarm_although_they_have_no_weight(tmp_path):
    project = create_typed_shop(tmp_path, lambda rows: rows.filter(EVENT == "view"))
    project.configure(events={"weights": {"view": 1}, "reversals": ["purchase"]})

    assert '"purchase: volume"' in run_checks(project, 3)


def test_acceptance_is_scoped_to_one_event_type(tmp_path):
    def change_events(events):
        is_cart = pl.int_range(pl.len()) % 5 == 1
        event_type = pl.when(is_cart).then(pl.lit("cart")).otherwise(EVENT)
        return add_event_types(events).with_columns(event=event_type)

    events = change_events(get_small_shop()[1])
    events = inject_fault(lambda rows: rows.filter(EVENT != "Purchase"))(events)
    events = inject_fault(lambda rows: rows.filter(EVENT != "cart"), start=1)(events)
    project = Project.create_shop(tmp_path, change=lambda _: events, logs={"event": "event"})
    run_checks(project, 1, accept=True)

    message = run_checks(project, 2)

    assert '"cart: volume"' in message
    assert "purchase" not in message


def test_shuffled_users_are_detected_without_times_of_day_or_repeats():
    generator = np.random.default_rng(0)
    baskets = pl.DataFrame({"user": np.arange(4000), "bundle": generator.integers(200, size=4000)})
    events = baskets.join(pl.DataFrame({"part": range(3)}), how="cross").select(
        USER.cast(pl.String),
        item=pl.format("{}-{}", "bundle", "part"),
        time=ONSET + pl.duration(days=USER // 100 - 35),
    )

    failed_checks = simulate_nights(inject_fault(FAULTS["sessions"])(events), range(2))

    assert failed_checks == {1: ["item pairs"]}


def test_missing_days_fail_the_run_until_they_are_ingested(tmp_path):
    project = Project.create_shop(tmp_path, change=inject_fault(pl.DataFrame.clear, day_count=3))

    assert "The 3 days from 2025-12-10 have no event" in run_checks(project, 5)
    assert run_checks(project, 20)
    is_missing = TIME.is_between(ONSET, ONSET + timedelta(3), "left")
    project.write("late.csv", get_small_shop()[1].filter(is_missing))
    assert not run_checks(project, 20)


def test_gap_before_the_lookback_window_raises_no_alarm_in_the_first_run():
    events = inject_fault(pl.DataFrame.clear, day_count=3)(get_small_shop()[1])

    assert simulate_nights(events, [15]) == {}


def test_accepted_freshness_alarm_does_not_suppress_an_id_format_alarm(tmp_path):
    project = Project.create_shop(tmp_path, change=inject_fault(pl.DataFrame.clear))
    run_checks(project, 4, accept=True)
    project.write("late.csv", FAULTS["item ids"](get_small_shop()[1].filter(TIME >= ONSET)))

    assert "letter case" in run_checks(project, 4)


def test_acceptance_does_not_cover_days_that_had_not_been_delivered(tmp_path):
    events = get_small_shop()[1]
    first_day = TIME.dt.date() == ONSET.date()
    project = Project.create_shop(tmp_path, change=lambda _: events.filter(TIME < ONSET))
    project.write("first.csv", events.filter(first_day).gather_every(10))
    run_checks(project, 3, accept=True)

    (acceptance,) = json.loads(project.store.read(layout.ALARMS))["accepted"]

    assert acceptance == {
        "since": "2025-12-10",
        "until": "2025-12-11",
        "checks": ["volume"],
        "subject": None,
    }


def test_accepted_volume_drop_does_not_suppress_a_later_item_permutation_alarm():
    events = inject_fault(FAULTS["volume"], day_count=1)(get_small_shop()[1])
    events = inject_fault(FAULTS["popular items"], start=1)(events)

    failed_checks = simulate_nights(events, range(3), accepted_offsets=[1])

    assert "popular items" in failed_checks[2]


def test_acceptance_expires_after_the_metric_recovers():
    events = inject_fault(FAULTS["volume"], day_count=1)(get_small_shop()[1])
    events = inject_fault(FAULTS["volume"], start=4, day_count=1)(events)

    assert list(simulate_nights(events, range(9), accepted_offsets=[1])) == [1, 5]


def test_accepted_id_format_change_does_not_suppress_a_second_alarm():
    events = inject_fault(FAULTS["item ids"])(get_small_shop()[1])
    events = inject_fault(lambda rows: rows.with_columns(ITEM + ".0"), start=10)(events)

    failed_checks = simulate_nights(events, range(12), accepted_offsets=[1])

    assert list(failed_checks) == [1, 11]
    assert "item ids" in failed_checks[11]


def test_acceptance_persists_beyond_the_check_window():
    events = inject_fault(FAULTS["known items"], start=-20)(get_small_shop()[1])

    assert list(simulate_nights(events, range(-19, 23), accepted_offsets=[-19])) == [-19]


def test_open_alarm_persists_beyond_the_check_window(tmp_path):
    project = Project.create_shop(tmp_path, change=inject_fault(FAULTS["known users"], start=-20))

    assert all(run_checks(project, offset) for offset in (-19, -5, 10, 22))


def test_unknown_item_alarm_persists_until_the_affected_days_are_replaced(tmp_path):
    project = Project.create_shop(tmp_path, change=inject_fault(FAULTS["known items"], day_count=2))
    assert "--replace" in run_checks(project, 5)
    corrected_path = tmp_path / "corrected.csv"
    get_small_shop()[1].write_csv(corrected_path)

    replace_period(
        project.config, project.store, ONSET.date(), date(2025, 12, 11), str(corrected_path)
    )

    assert not run_checks(project, 5)


def test_new_user_spike_raises_no_alarm():
    def add_new_users(rows):
        copies = [rows.with_columns(USER + f"-{index}", item=ITEM.first()) for index in range(7)]
        return pl.concat([rows, *copies])

    events = inject_fault(add_new_users, day_count=1)(get_small_shop()[1])

    assert simulate_nights(events, range(1, 16)) == {}


def test_accepted_gap_does_not_suppress_a_later_freshness_alarm():
    events = inject_fault(pl.DataFrame.clear, start=-12, day_count=12)(get_small_shop()[1])
    events = inject_fault(pl.DataFrame.clear, start=5)(events)

    failed_checks = simulate_nights(events, range(-8, 10), accepted_offsets=[-8])

    assert failed_checks == {-8: ["freshness"], 8: ["freshness"], 9: ["freshness"]}


@pytest.mark.parametrize("open_weekdays", [[5, 6, 7], [1]])
def test_recurring_weekly_gaps_raise_no_alarm(open_weekdays):
    events = get_small_shop()[1].filter(TIME.dt.weekday().is_in(open_weekdays))

    assert simulate_nights(events, range(14)) == {}


def test_freshness_error_suggests_increasing_max_silence_days(tmp_path):
    project = Project.create_shop(tmp_path, change=inject_fault(pl.DataFrame.clear))

    assert "checks.max_silence_days" in run_checks(project, 6)
    assert not run_checks(project.configure(checks={"max_silence_days": 7}), 6)


@pytest.mark.parametrize(("users_per_day", "item_count"), [(5, 30), (30, 300), (200, 60)])
def test_stationary_log_raises_no_alarm(users_per_day, item_count):
    events = generate_stationary_events(0, users_per_day, item_count)

    assert simulate_nights(events, range(-88, 1)) == {}


def test_small_log_accumulates_evidence_over_several_days():
    events = generate_stationary_events(0, users_per_day=2, item_count=30, day_count=60)

    failed_checks = simulate_nights(
        inject_fault(FAULTS["known items"], start=-9)(events), range(-9, 1)
    )

    assert -8 < min(failed_checks) <= -2


def test_faults_are_detected_in_a_sample_of_the_users(monkeypatch):
    monkeypatch.setattr(daily_log, "SAMPLE_USERS_PER_DAY", 30)

    failed_checks = simulate_nights(
        inject_fault(FAULTS["known users"])(get_small_shop()[1]), range(-5, 2)
    )

    assert list(failed_checks) == [1]


def test_day_boundaries_are_local_midnight_across_dst_transitions():
    days = pl.datetime_range(date(2025, 3, 1), date(2025, 11, 30), time_zone="CET", eager=True)
    log = EventLog.from_frame(pl.DataFrame({"user_id": "u", "item_id": "i", "time": days}))

    assert daily_log.DailyLog(log, "CET").row_counts.tolist() == [1] * len(days)


def test_checks_as_of_latest_pass_with_an_incomplete_last_day(tmp_path):
    project = Project.create_shop(
        tmp_path, change=lambda events: events.filter(datetime(2025, 12, 31, 2) > TIME)
    )

    assert all(check.passed for check in check_data.function(*project.load_dataset("latest")))


def test_event_types_do_not_depend_on_row_order():
    events = pl.DataFrame(
        {"user_id": "u", "item_id": "i", "time": ONSET, "event": ["b", " A", "a"]}
    )

    for rows in (events, events.reverse()):
        log = EventLog.from_frame(rows)
        assert [log.event_type_names[code] for code in log.event_type] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("name", "kind", "subject"),
    [
        ("freshness", CheckKind.FRESHNESS, None),
        ("items table", CheckKind.TABLE, "items"),
        ("against trending", CheckKind.BASELINE, None),
        ("against the live settings", CheckKind.LIVE_SETTINGS, None),
        ("cheap: against its baseline", CheckKind.BASELINE, "cheap"),
        ("cheap: validity", CheckKind.VALIDITY, "cheap"),
        ("drift, last day", CheckKind.OBSOLETE, None),
    ],
)
def test_stored_check_without_a_kind_derives_the_kind_from_its_name(name, kind, subject):
    check = Check.model_validate({"name": name, "passed": True, "detail": ""})

    assert check.kind == kind
    assert check.subject == subject


@pytest.mark.parametrize(
    ("delivery", "resolution"),
    [
        ("current", "remove"),
        ("appended", "remove"),
        ("appended", "accept"),
        ("late", "accept"),
        ("undated", "remove"),
        ("undated", "accept"),
    ],
)
def test_delivery_with_excess_bad_rows_fails_regardless_of_valid_history(
    tmp_path, delivery, resolution
):
    project = Project.create_shop(tmp_path, change=select_days(-34, 4))
    assert not run_checks(project, 0)
    day = {"late": "2025-11-08", "undated": "never"}.get(delivery, "2025-12-10")
    rows = "".join(f"u{n:03},{'' if n % 5 < 3 else 'i001'},{day},click,\n" for n in range(300))
    log = (tmp_path / "logs/all.csv").read_text()
    start = log if delivery == "appended" else log.partition("\n")[0] + "\n"
    file = project.write("all.csv" if delivery == "appended" else "new.csv", start + rows)
    project.ingest()
    assert all("quarantined" in run_checks(project, offset) for offset in (1, 3))
    if resolution == "remove":
        file.unlink()
    else:
        run_checks(project, 3, accept=True)
    assert not run_checks(project, 4)


@pytest.mark.parametrize(
    ("damage", "expected_message"),
    [
        (lambda rows: rows.head(20), "20 rows, where it had 200"),
        (lambda rows: rows.with_columns(stock=pl.int_range(pl.len()) < 20), "20 available items"),
        (lambda rows: rows.with_columns(title=None), "0 values of `title`"),
        (
            lambda rows: rows.with_columns(ITEM.str.replace(r"^i([01][1-9])", "x$1")),
            "newest events' ids",
        ),
    ],
)
def test_table_is_checked_against_its_last_valid_snapshot(tmp_path, damage, expected_message):
    project = Project.create_shop(tmp_path, change=select_days(-5, 5), items={"available": "stock"})
    valid_table = get_small_shop()[0].build_item_table().with_columns(stock=True)

    def write_table(rows, price):
        rows.with_columns(price=price).write_csv(tmp_path / "items.csv")

    write_table(valid_table, 0)
    assert not run_checks(project, 0)
    for offset in (1, 2):
        write_table(damage(valid_table), offset)
        assert expected_message in run_checks(project, offset)
    write_table(valid_table.head(190), 3)
    assert not run_checks(project, 3)
    write_table(damage(valid_table), 4)
    run_checks(project, 4, accept=True)
    write_table(damage(valid_table), 5)
    assert not run_checks(project, 5)


def test_exceeded_memory_budget_raises_config_error_before_loading(tmp_path, monkeypatch):
    monkeypatch.delattr(EventStore, "load_days")
    with pytest.raises(ConfigError, match=r"needs about .* GB.*models\.slim\.neighbours"):
        Project.create_shop(tmp_path, compute={"memory_gb": 0.1}).load_dataset()


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/system.slice/shop.service", "system.slice/shop.service/memory.max"),
        ("0::/slurm/job_1/step_0", "slurm/job_1/memory.max"),
        ("0::/", "memory.max"),
        ("4:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
def test_cgroup_memory_limit_is_read(tmp_path, line, file):
    for name, text in (
        ("proc/self/cgroup", f"3:cpu:/\n{line}\n"),
        (f"sys/fs/cgroup/{file}", "123\n"),
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert min(read_cgroup_limits(tmp_path)) == 123
