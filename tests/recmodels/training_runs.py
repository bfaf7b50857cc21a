"""Small logs and in-memory walk-forward runs, for tests of members and training."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
import polars as pl

from harness.projects import QUICK, get_small_shop
from nightrec.recmodels.data import AttributeTables, EventLog, Fold, to_epoch_days
from nightrec.recmodels.data.windows import plan_windows
from nightrec.recmodels.kernels import NO_ITEM, Compute, Pairs
from nightrec.recmodels.members import Context, Request
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.training.fits import fit_member, get_fitted_members, observe_window
from nightrec.recmodels.training.plan import TrainingPlan
from nightrec.recmodels.training.walk_forward import WindowSplit, run_walk_forward
from nightrec.schemas import ModelConfig
from nightrec.schemas.config import EventsConfig
from nightrec.schemas.lists import ListsConfig

CUTOFF = datetime(2026, 1, 1, tzinfo=UTC)
ONE_THREAD = Compute(1, "cpu")
SECONDS_PER_DAY = 86_400
FUNNEL_EVENTS = {
    "weights": {"view": 1, "cart": 3, "purchase": 5},
    "seen": ["purchase"],
    "target": ["cart", "purchase"],
}


@dataclass(frozen=True)
class TrainingRun:
    splits: dict  # By stage.
    final_fit_arguments: dict  # The positional arguments of each member's last `fit_member`.

    @property
    def fold(self):
        return self.splits["final"].fold

    @property
    def members(self):
        return get_fitted_members(self.splits["final"].fits)


def build_config(*names, **sections):
    """Return a config with reduced training budgets for the members `names` (default: all)."""
    return ModelConfig(models={**QUICK, "use": names or None}, **sections)


def run_training(events, config, tables=None, required_members=()):
    log = EventLog.from_frame(events.filter(pl.col("time") < CUTOFF), config.events)
    fit_arguments = {}

    def build_split(window):
        fold = Fold.from_log(log, tables or AttributeTables(), window.start, window.time_scale)
        return WindowSplit(window, fold, Holdout.from_window(log, fold, window, config))

    def record_and_fit_member(job, *arguments):
        fit_arguments[job.member_class.name] = (job, *arguments)
        return fit_member(job, *arguments, compute=ONE_THREAD)

    def collect_evidence(window, *arguments):
        return observe_window(*arguments, ONE_THREAD)

    plan = TrainingPlan.from_config(config).with_required_members(required_members)
    windows = plan_windows(log, to_epoch_days(CUTOFF), config)
    splits = run_walk_forward(plan, windows, build_split, record_and_fit_member, collect_evidence)
    return TrainingRun(splits, fit_arguments)


def get_shop_events():
    _, events = get_small_shop()
    return events.select(
        "rating", user_id="user", item_id="item", time=pl.col("time").dt.replace_time_zone("UTC")
    )


@cache
def simulate_news_events(day_count):
    """Simulate `day_count` days of news: 40 articles a day, each read for hours by random users."""
    random = np.random.default_rng(0)
    event_count = 1500 * day_count
    launch_days = np.arange(40 * day_count) / 40
    popularity = random.lognormal(0, 1.2, len(launch_days))
    articles = random.choice(len(launch_days), event_count, p=popularity / popularity.sum())
    days_ago = day_count - launch_days[articles] - random.exponential(0.4, event_count)
    return pl.select(
        user_id=pl.Series(random.integers(1500, size=event_count)).cast(pl.String),
        item_id=pl.Series(articles).cast(pl.String),
        time=CUTOFF - pl.duration(seconds=pl.Series((days_ago * SECONDS_PER_DAY).astype(int))),
    )


def build_fold(rows, items=None):
    """Build a fold from `rows` of (user id, item id, days before the cutoff)."""
    events = pl.DataFrame(
        [(user, item, CUTOFF - timedelta(days_ago)) for user, item, days_ago in rows],
        ["user_id", "item_id", "time"],
        orient="row",
    )
    return Fold.from_log(EventLog.from_frame(events), AttributeTables(items), to_epoch_days(CUTOFF))


def build_typed_events(rows):
    """Build a frame from `rows` of (user id, item id, event type, days before the cutoff)."""
    return pl.DataFrame(
        [(*values, CUTOFF - timedelta(days_ago)) for *values, days_ago in rows],
        ["user_id", "item_id", "event", "time"],
        orient="row",
    )


def build_member_request(member_class, rows, **events_section):
    """Fit `member_class` on `rows` as in `build_typed_events`, and request the first user by id."""
    log = EventLog.from_frame(build_typed_events(rows), EventsConfig(**events_section))
    fold = Fold.from_log(log, AttributeTables(), to_epoch_days(CUTOFF))
    members = {member_class.name: fit_default_member(member_class, fold)}
    rules = Rules.from_settings(fold, ListsConfig(keep_stopped=True))
    return Request(fold, rules, members).take([0])


def list_item_ids(request, member_name, k):
    """Return the ids of up to `k` candidates of `member_name` for the first user of `request`."""
    items = request.members[member_name].candidates(request, k).items[0]
    return request.fold.catalogue.ids.gather(items[items != NO_ITEM]).to_list()


def compute_features_by_item(request, member_name):
    """Return the first user's features from `member_name`, each as a dict by item id."""
    item_ids = request.fold.catalogue.ids
    pairs = Pairs(np.zeros(len(item_ids), int), np.arange(len(item_ids), dtype=np.int32))
    return {
        feature.name: dict(zip(item_ids, feature.values.tolist(), strict=True))
        for feature in request.members[member_name].features(request, pairs)
    }


def fit_default_member(member_class, fold):
    settings = member_class.parse_settings(ModelConfig())
    return member_class.fit(fold, settings, Context(compute=ONE_THREAD))
