"""Tests of the nightly flow's point-in-time correctness and of the release contents."""

from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter

from harness.projects import END, QUICK, Project, get_small_shop
from harness.services import wait_until
from nightrec.flows.nightly import nightly
from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.members.stack import StackMember
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.serving.in_memory_training import train_in_memory

pytestmark = pytest.mark.usefixtures("server")
TIME = pl.col("time")


def backdate_item_snapshot(project, day):
    """Rename the only item table snapshot of `project` to have the date `day` (YYYYMMDD)."""
    (path,) = (project.directory / "store/attributes/items").iterdir()
    path.rename(path.with_name(day + path.name[len(day) :]))


def test_every_member_is_fitted_without_failure(full_run):
    records = full_run.outcome.manifest.models
    assert records.keys() >= {
        "slim",
        "trending",
        "dual_gcn",
        "gcfm",
        "rating_stack",
        "stack",
        "popularity",
    }
    assert not any(record.failure for record in records.values())


def test_ndcg_increases_from_the_baselines_to_slim_to_the_stack(full_run):
    records = full_run.outcome.manifest.models
    ndcg = {name: record.metrics.get("ndcg") for name, record in records.items()}
    assert ndcg["stack"] > ndcg["slim"] > max(ndcg["trending"], ndcg["popularity"])


def test_ablation_shows_that_slim_improves_the_stack(full_run):
    assert full_run.outcome.manifest.models["stack"].details["members"]["slim"]["gain"] > 0


def test_rating_stack_has_lower_rmse_than_the_mean_rating(full_run):
    metrics = full_run.outcome.manifest.models["rating_stack"].metrics
    assert metrics["rmse"] < metrics["rmse_mean"]


def test_every_member_is_refitted_up_to_the_cutoff(full_run):
    manifest = full_run.outcome.manifest
    # The shop's visits have no order to learn, so the session member may lose to the stack.
    records = [record for name, record in manifest.models.items() if name != "session"]
    days = {record.trained_through.date() for record in records}
    assert days == {manifest.as_of}


def test_every_user_has_a_list(full_run):
    assert full_run.read_table()["user_id"].n_unique() == get_small_shop()[1]["user"].n_unique()


def test_manifest_records_the_tuning_trials(full_run):
    assert len(full_run.outcome.manifest.inputs.tuning.trials) == 2


@pytest.mark.parametrize("model_name", ["stack", "gcfm", "slim", "dual_gcn", "trending"])
def test_recommend_returns_only_unseen_allowed_items(full_run, model_name):
    recommender = Recommender.load(full_run.directory / "store")
    user_index = int(np.diff(recommender.fold.users.seen.indptr).argmax())
    fold = recommender.fold.take(slice(user_index, user_index + 1))
    seen_items = fold.users.seen.indices
    unseen_items = np.setdiff1d(np.flatnonzero(recommender.rules.allowed), seen_items)[[0, -1]]
    allowed_ids = fold.catalogue.ids.gather(np.append(seen_items[:8], unseen_items))
    recommender = replace(recommender, model=PublishedModel(model_name))
    rows = recommender.recommend(fold.users.ids[0], 5, allow=allowed_ids)
    assert sorted(rows["item_id"]) == fold.catalogue.ids[unseen_items].to_list()


def read_run_graph(client, flow_run_id):
    """Return the parent names of each task run in the flow run `flow_run_id`.

    Returns:
        The parent names, or None if the server has not yet recorded the last task run.
    """
    nodes = dict(client._client.get(f"/flow_runs/{flow_run_id}/graph-v2").json()["nodes"])
    labels = {node_id: node["label"] for node_id, node in nodes.items()}
    parents = {
        node["label"]: {labels.get(parent["id"]) for parent in node["parents"]}
        for node in nodes.values()
    }
    return parents if "Clear old files" in parents else None


def test_flow_run_metadata_is_recorded_in_prefect(tmp_path, task_states):
    project = Project.create_shop(tmp_path, models={"use": ["slim", "stack"]})
    state = nightly(project.path, END, return_state=True)
    run_id = state.state_details.flow_run_id
    with get_client(sync_client=True) as client:
        parents = wait_until(lambda: read_run_graph(client, run_id))
        artifacts = client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [run_id]}))
        run_name = client.read_flow_run(run_id).name

    assert state.name == "Published"
    assert run_name == f"nightly {tmp_path.name} {END}"
    artifact_keys = {artifact.key for artifact in artifacts}
    assert artifact_keys == {"nightrec-verdict", "nightrec-metrics", "nightrec-pages"}
    final = f"final {END}"
    expected_parents = {
        "Load and split by time": {"Ingest and validate"},
        f"Build the fold, {final}": {"Load and split by time"},
        f"Fit slim, {final}": {f"Build the fold, {final}"},
        f"Fit stack, {final}": {
            f"Fit slim_trend, {final}",
            "Gather evidence for stack, test 2025-12-26",
        },
        "Make lists, part 1 of 2": {"Choose the model", f"Fit stack, {final}"},
        "Gate": {"Make lists, part 2 of 2", "Evaluate", "Read the live release"},
        "Publish": {"Write the release"},
    }
    for task_name, expected in expected_parents.items():
        assert expected <= parents[task_name], task_name
    assert f"Fit trending, {final}" not in parents[f"Fit slim, {final}"]


def test_published_lists_match_in_memory_training(tmp_path):
    project = Project.create_shop(tmp_path, models="all", items=None, compute={"threads": 2})
    project.run()
    run = project.run_context.with_date(END)
    release = train_in_memory(project.read_events(), run.cutoff, run.config, Compute(1))
    recommender = Recommender.from_release(release)
    rows = pl.concat(map(recommender.recommend, release.fold.users.ids[:40])).drop("title")
    assert rows.equals(project.read_table().head(rows.height))


def test_attribute_is_used_only_from_the_day_of_its_first_snapshot(tmp_path):
    # The column is computed from the latest events, so it leaks every past window's sales.
    recent_events = get_small_shop()[1].filter(datetime(2025, 12, 20) <= TIME)
    sales = recent_events["item"].value_counts(name="sold")

    def compute_stack_ndcg(snapshot_day):
        project = Project.create_shop(
            tmp_path / str(snapshot_day), models={"use": ["stack"]}, items={"attributes": []}
        )
        if snapshot_day:
            items_path = project.directory / "items.csv"
            pl.read_csv(items_path).join(sales, on="item", how="left").write_csv(items_path)
            project.configure(items={"attributes": ["sold"]}).ingest()
            backdate_item_snapshot(project, snapshot_day)
        record = project.run().manifest.models["stack"]
        return record.validation_ndcg, record.metrics["ndcg"]

    ndcg_without_attribute = compute_stack_ndcg(None)
    assert compute_stack_ndcg("20260101") == ndcg_without_attribute
    assert compute_stack_ndcg("20250101") != ndcg_without_attribute


@pytest.mark.xdist_group("past_date")
class TestRunForAPastDate:
    """Tests that a past-date run ignores later events, releases and tuning, and the row order."""

    CUTOFF = datetime(2025, 12, 26)

    @pytest.fixture(scope="class")
    @classmethod
    def runs(cls, server, tmp_path_factory):
        def add_future_bestseller_and_shuffle(events):
            future_events = events.filter(cls.CUTOFF <= TIME).head(1000)
            bestseller_events = future_events.with_columns(item=pl.lit("!new"))
            return pl.concat([events, bestseller_events]).sample(fraction=1, shuffle=True, seed=0)

        reference = Project.create_shop(
            tmp_path_factory.mktemp("reference"),
            models="all",
            change=lambda events: events.filter(cls.CUTOFF > TIME),
        )
        project = Project.create_shop(
            tmp_path_factory.mktemp("later"),
            models="all",
            change=add_future_bestseller_and_shuffle,
            tuning={"models": ["slim"]},
        )
        later_manifest = project.run(models="slim", trials=2, promote="force").manifest
        return SimpleNamespace(
            reference=reference,
            reference_manifest=reference.run(cls.CUTOFF.date()).manifest,
            project=project,
            manifest=project.run(cls.CUTOFF.date()).manifest,
            later_manifest=later_manifest,
        )

    def test_lists_are_independent_of_events_after_the_cutoff(self, runs):
        assert runs.project.read_table(release=runs.manifest.id).equals(runs.reference.read_table())

    def test_metrics_are_independent_of_events_after_the_cutoff(self, runs):
        assert runs.manifest.models.keys() == runs.reference_manifest.models.keys()
        for name, record in runs.manifest.models.items():
            assert record.metrics == runs.reference_manifest.models[name].metrics, name

    def test_later_release_remains_live(self, runs):
        assert runs.project.live_release == runs.later_manifest.id


@pytest.mark.xdist_group("item_table")
class TestItemTable:
    """Tests of runs on an item table with out-of-stock, denied and cold-start items."""

    @pytest.fixture(scope="class")
    @classmethod
    def runs(cls, server, tmp_path_factory):
        recent_items = get_small_shop()[1].tail(2000)["item"]
        out_of_stock, denied = recent_items.value_counts(sort=True)["item"][:2]
        project = Project.create_shop(
            tmp_path_factory.mktemp("item_table"),
            items={"available": "stock"},
            lists={"length": 200, "deny": [denied]},
        )
        items_path = project.directory / "items.csv"
        items = pl.read_csv(items_path)
        items = pl.concat([items, items.head(1).with_columns(item=pl.lit("cold"))])
        stock = pl.when(pl.col("item") == out_of_stock).then(0).otherwise(7)
        items.with_columns(stock=stock).write_csv(items_path)
        late_manifest = project.run().manifest
        late_rows = project.read_table()
        backdate_item_snapshot(project, "20251230")
        project.run()
        return SimpleNamespace(
            project=project,
            late_manifest=late_manifest,
            late_rows=late_rows,
            excluded_ids={out_of_stock, denied},
        )

    def test_snapshot_after_the_cutoff_adds_no_cold_start_item(self, runs):
        assert runs.late_manifest.inputs.late_snapshots == ["items"]
        assert "cold" not in runs.late_rows["item_id"]

    def test_snapshot_before_the_cutoff_adds_a_cold_start_item(self, runs):
        assert "cold" in runs.project.read_table().filter(source="slim_trend")["item_id"]

    @pytest.mark.parametrize(
        ("table_name", "column"),
        [
            ("recommendations", "item_id"),
            ("fallback", "item_id"),
            ("similar_items", "similar_item_id"),
        ],
    )
    def test_unavailable_and_denied_items_are_not_listed(self, runs, table_name, column):
        assert runs.excluded_ids.isdisjoint(runs.project.read_table(table_name)[column])


def test_seen_items_are_listed_only_with_repeats(tmp_path):
    project = Project.create_shop(tmp_path)
    seen_pairs = get_small_shop()[1].select(user_id="user", item_id="item")

    def count_seen_rows(repeats):
        project.configure(lists={"repeats": repeats}).run()
        return project.read_table().join(seen_pairs, on=seen_pairs.columns, how="semi").height

    assert count_seen_rows(repeats=False) == 0
    assert count_seen_rows(repeats=True) > 0


def test_diverging_member_is_excluded_from_the_stack_as_failed(tmp_path):
    models = {
        "use": ["slim", "dual_gcn", "stack"],
        "dual_gcn": {"learning_rate": 1e20, "steps": 20},
    }
    project = Project.create_shop(tmp_path, models=models)
    manifest = project.run().manifest
    assert "diverged" in manifest.models["dual_gcn"].failure
    assert "dual_gcn" not in manifest.models["stack"].settings["members"]
    assert project.read_table()["score"].is_finite().all()


def test_stack_that_underperforms_on_validation_is_not_published(tmp_path, monkeypatch):
    compute_logits = StackMember.compute_candidate_logits
    monkeypatch.setattr(StackMember, compute_logits.__name__, lambda *args: -compute_logits(*args))
    manifest = Project.create_shop(tmp_path, models={"use": ["slim", "stack"]}).run().manifest
    validation_ndcg = {
        name: record.validation_ndcg or 0 for name, record in manifest.models.items()
    }
    assert manifest.published_model == max(validation_ndcg, key=validation_ndcg.get) != "stack"
    assert "did not beat" in manifest.choice


@pytest.mark.parametrize(
    "rows",
    [
        ["a,x,2025-12-31", "b,y,2025-12-31"],
        ["a,x,2025-12-29", "b,y,2025-12-30", "a,y,2025-12-31", "c,z,2025-12-31"],
    ],
)
def test_run_on_a_minimal_log_publishes_with_a_manifest_note(tmp_path, rows):
    project = Project(tmp_path, models=QUICK)
    project.write("a.csv", "\n".join(["user,item,time", *rows]))
    outcome = project.run("latest", trials=2)
    assert outcome.status == "published"
    assert any("dropped" in note for note in outcome.manifest.notes)


def test_log_without_timestamps_is_split_at_random(tmp_path):
    manifest = Project.create_shop(tmp_path, logs={"time": None}).run("latest").manifest
    assert manifest.split.kind == "random"
    baseline_ndcg = manifest.models["popularity"].metrics["ndcg"]
    assert manifest.models["slim"].metrics["ndcg"] > 1.5 * baseline_ndcg


def write_unbiased_sample(path, shop, preferences):
    """Write 20 uniform impressions per user to `path`, with click probabilities `preferences`."""
    rng = np.random.default_rng(0)
    user_count, item_count = preferences.shape
    users = np.repeat(np.arange(user_count), 20)
    items = rng.integers(item_count, size=len(users))
    is_clicked = rng.random(len(users)) < preferences[users, items]
    sample = {
        "user": shop.user_ids.gather(users),
        "item": shop.item_ids.gather(items),
        "event": np.where(is_clicked, "click", "impression"),
        "time": "2025-12-01",
        "rating": None,
    }
    pl.DataFrame(sample).write_csv(path)


def test_preference_setting_increases_the_true_preference_of_listed_items(tmp_path):
    shop, _ = get_small_shop()
    preferences = shop.compute_preference(np.arange(len(shop.user_ids)))
    project = Project.create_shop(
        tmp_path,
        models={"use": ["slim", "dual_gcn"]},
        change=lambda _: shop.simulate_events(impressions=True),
        logs={"event": "event"},
        events={"impressions": ["impression"]},
        evaluation={"unbiased_sample": "sample.csv"},
    )
    write_unbiased_sample(tmp_path / "sample.csv", shop, preferences)

    def get_mean_preference():
        indices = project.read_table().select(pl.col("user_id", "item_id").str.slice(1).cast(int))
        return preferences[indices["user_id"].to_numpy(), indices["item_id"].to_numpy()].mean()

    project.configure(lists={"preference": 0}).run()
    default_preference = get_mean_preference()
    records = project.configure(lists={"preference": 1}).run().manifest.models
    assert get_mean_preference() > default_preference + 0.03
    baseline_ndcg = records["trending"].unbiased["ndcg"]
    assert records["preference_blend"].unbiased["ndcg"] > baseline_ndcg + 0.05


@pytest.mark.xdist_group("warm_start")
class TestWarmStart:
    """Tests that only the final fit is warm-started from the live release."""

    @pytest.fixture(scope="class")
    @classmethod
    def runs(cls, server, tmp_path_factory):
        models = {**QUICK, "use": ["slim", "dual_gcn"]}
        warm = Project.create_shop(
            tmp_path_factory.mktemp("warm"), models=models | {"warm_start": True}
        )
        cold = Project.create_shop(
            tmp_path_factory.mktemp("cold"), models=models | {"warm_start": False}
        )
        parent_manifest = warm.run("2025-12-30").manifest
        return SimpleNamespace(
            warm=warm,
            cold=cold,
            parent_manifest=parent_manifest,
            warm_manifest=warm.run().manifest,
            cold_manifest=cold.run().manifest,
        )

    def test_manifest_records_the_parent_release(self, runs):
        assert runs.warm_manifest.inputs.parent == runs.parent_manifest.id

    def test_warm_start_does_not_change_holdout_metrics(self, runs):
        expected = runs.cold_manifest.models["dual_gcn"].metrics
        assert runs.warm_manifest.models["dual_gcn"].metrics == expected

    def test_final_embeddings_differ_from_the_cold_start_embeddings(self, runs):
        def load_item_embeddings(project):
            return Recommender.load(project.directory / "store").members["dual_gcn"].towers[0].items

        assert not np.allclose(load_item_embeddings(runs.warm), load_item_embeddings(runs.cold))

    def test_run_for_an_earlier_date_has_no_parent(self, runs):
        assert runs.warm.run("2025-12-29").manifest.inputs.parent is None
