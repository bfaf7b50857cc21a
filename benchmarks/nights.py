"""False alarm and fault detection rates of the data checks, on every date of the timed logs.

python -m benchmarks.nights [--onsets N] [LOG ...]

Each alarm on the unmodified log is accepted, as by an operator. Each fault is injected at evenly
spaced onsets, and is detected if a run fails within three days. That alarm is then accepted,
and the following runs must pass. The checks of a date read no later event, so one
FeedChecker serves all dates of a log.
"""

import argparse
import sys
from collections import Counter
from datetime import timedelta

import numpy as np
import polars as pl

from benchmarks import data
from nightrec.deployments.terminal import print_table
from nightrec.recmodels.data import EventLog, to_epoch_days
from nightrec.recmodels.data.event_encoding import compact_events
from nightrec.schemas import dates
from nightrec.schemas.checks import AlarmState
from nightrec.schemas.config import ChecksConfig, EventsConfig
from nightrec.tasks.data_checks.alarms import REFERENCE_DAYS
from nightrec.tasks.data_checks.daily_log import DailyLog
from nightrec.tasks.data_checks.feed import FeedChecker, record_failures

LOGS = (
    "online-retail",
    "movietweetings",
    "ta-feng",
    "globo",
    "rees46-electronics",
    "retailrocket",
    "kuairand-pure",
    "far-trans",
    "foursquare-nyc",
    "tmall",
    "amazon-beauty",
    "ml-latest-small",
)
# The fault "one type stops" removes the event type with the largest weight.
EVENT_RULES = {
    "rees46-electronics": EventsConfig(weights={"view": 1, "cart": 3, "purchase": 5}),
    "retailrocket": EventsConfig(weights={"view": 1, "addtocart": 3, "transaction": 5}),
    "kuairand-pure": EventsConfig(weights={"click": 1, "like": 3}, impressions=["impression"]),
    "far-trans": EventsConfig(weights={"sell": 1, "buy": 2}),
}
DEFAULT_RULES = EventsConfig(weights={"event": 1})
DETECTION_NIGHTS = 3
FOLLOW_UP_NIGHTS = 7
MISSING_DAYS = 3
MIN_HISTORY_DAYS = 8
MAX_ONSET_AGE_DAYS = 365
SALE_FACTOR = 8

USER = pl.col("user_id")
ITEM = pl.col("item_id")
EVENT = pl.col("event")
DATE = pl.col("time").dt.date()


def create_faults(events, rules):
    """Return, by fault name, a function that injects the fault into the post-onset rows."""
    item_ids = events["item_id"].unique().sort()
    changes = {
        "types renamed": EVENT + "_v2",
        "quantities negative": pl.lit(-1.0).alias("quantity"),
        "one user": USER.first(),
        "users shuffled": USER.shuffle(0).over(DATE),
        "users respelled": USER + ".0",
        "users rehashed": USER.hash().cast(pl.String),
        "items respelled": ("0" + ITEM).alias("item_id"),
        "items rehashed": ITEM.hash().cast(pl.String),
        "items swapped": ITEM.replace_strict(item_ids, item_ids.shuffle(0)),
    }
    faults = {
        name: lambda rows, change=change: rows.with_columns(change)
        for name, change in changes.items()
    }
    faults["a tenth of the rows"] = lambda rows: rows.sample(fraction=0.1, seed=0)
    faults["three days missing"] = lambda rows: rows.filter(
        DATE.min() + timedelta(MISSING_DAYS) <= DATE
    )
    if len(rules.weights) > 1:
        top_type = max(rules.weights, key=rules.weights.get)
        faults["one type stops"] = lambda rows: rows.filter(top_type != EVENT)
    return faults


def add_new_user_spike(rows):
    """Multiply the first day's event count in `rows` by SALE_FACTOR, using new user ids."""
    first_day = rows.filter(DATE.min() == DATE)
    copies = [first_day.with_columns(USER + f"-new{index}") for index in range(1, SALE_FACTOR)]
    return pl.concat([rows, *copies])


def create_checker(*compacted_frames):
    log = EventLog.from_daily_frames([frame.clone() for frame in compacted_frames], seed=0)
    return FeedChecker(DailyLog(log, "UTC"), ChecksConfig())


def run_data_checks(checker, as_of, alarms):
    """Return the failed checks for `as_of`, and record them as accepted in `alarms`."""
    findings = checker.check_events(as_of, to_epoch_days(dates.get_day_start(as_of, "UTC")), alarms)
    failures = [finding for finding in findings if not finding.check.passed]
    record_failures(alarms, failures, accept=True)
    return [failure.check for failure in failures]


def find_alarms(checker, run_dates, alarms):
    return {
        run_date: checks
        for run_date in run_dates
        if (checks := run_data_checks(checker, run_date, alarms))
    }


def print_alarms(prefix, raised_alarms):
    for run_date, checks in raised_alarms.items():
        details = " ".join(f"[{check.name}] {check.detail}" for check in checks)
        print(prefix, run_date, details, file=sys.stderr)


def select_onsets(days, baseline_alarms, onset_count):
    """Return evenly spaced onsets among the log's `days`, each with its detection deadline.

    A day without events cannot trigger a detection, so the run for that day is not counted. An
    onset is excluded if the unmodified log raises an alarm in those runs, because that alarm is not
    a detection.
    """
    eligible = []
    first_index = max(MIN_HISTORY_DAYS, min(len(days) // 4, REFERENCE_DAYS))
    for index in range(first_index, len(days) - DETECTION_NIGHTS - 1):
        onset = days[index]
        deadline = days[index + DETECTION_NIGHTS - 1] + timedelta(1)
        is_recent = (days[-1] - onset).days <= MAX_ONSET_AGE_DAYS
        if is_recent and not any(onset < run_date <= deadline for run_date in baseline_alarms):
            eligible.append((onset, deadline))
    midpoints = (np.arange(onset_count) + 0.5) * len(eligible) / max(onset_count, 1)
    return dict(eligible[int(midpoint)] for midpoint in midpoints)


def measure_log(name, onset_count):
    """Return a result row with the alarm and detection counts of the log `name`."""
    rules = EVENT_RULES.get(name, DEFAULT_RULES)
    if name in EVENT_RULES:
        events = data.load_events(name, ["event"])
    else:
        events = data.load_events(name).with_columns(event=pl.lit("event"))
    events = events.with_columns(quantity=1.0)
    days = events.select(DATE.unique().sort()).to_series().to_list()
    run_dates = pl.date_range(days[0] + timedelta(1), days[-1], eager=True).to_list()
    clean_alarms = AlarmState()
    baseline_alarms = find_alarms(
        create_checker(compact_events(events, rules)), run_dates, clean_alarms
    )
    print_alarms(f"{name}: stop", baseline_alarms)

    deadlines = select_onsets(days, baseline_alarms, onset_count)
    faults = create_faults(events, rules)
    detections = Counter()
    later_alarm_count = 0
    sale_alarm_count = 0
    for onset, deadline in deadlines.items():
        last_run_date = deadline + timedelta(FOLLOW_UP_NIGHTS)
        later_run_dates = [run_date for run_date in run_dates if onset < run_date <= last_run_date]
        history = compact_events(events.filter(onset > DATE), rules)
        rows = events.filter(DATE.is_between(onset, later_run_dates[-1]))
        accepted = [entry for entry in clean_alarms.accepted if entry.until <= onset]
        for fault, inject in (faults | {"sale": add_new_user_spike}).items():
            checker = create_checker(history, compact_events(inject(rows), rules))
            raised_alarms = find_alarms(checker, later_run_dates, AlarmState(accepted=accepted))
            # An alarm that the unmodified log also raises is not due to the fault.
            raised_alarms = {
                run_date: checks
                for run_date, checks in raised_alarms.items()
                if {check.name for check in checks}
                - {check.name for check in baseline_alarms.get(run_date, ())}
            }
            if fault == "sale":
                sale_alarm_count += len(raised_alarms)
                print_alarms(f"{name}: sale on {onset}", raised_alarms)
            elif raised_alarms and min(raised_alarms) <= deadline:
                detections[fault] += 1
                del raised_alarms[min(raised_alarms)]
                later_alarm_count += len(raised_alarms)
                print_alarms(f"{name}: {fault} from {onset}, after the acceptance", raised_alarms)
            else:
                first_alarm_date = min(raised_alarms, default="none")
                print(
                    f"{name}: {fault} from {onset} missed; stop: {first_alarm_date}",
                    file=sys.stderr,
                )
    return {
        "Log": name,
        "Nights": len(run_dates),
        "Stops": len(baseline_alarms),
        "Onsets": len(deadlines),
        **{fault: detections[fault] for fault in faults},
        "one type stops": detections["one type stops"] if "one type stops" in faults else "",
        "Stops after an acceptance": later_alarm_count,
        "Stops after a sale": sale_alarm_count,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", default=LOGS)
    parser.add_argument("--onsets", type=int, default=4)
    arguments = parser.parse_args()
    print_table([measure_log(name, arguments.onsets) for name in arguments.logs])
