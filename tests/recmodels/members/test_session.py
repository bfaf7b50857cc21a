"""The rankers that the session member trains or reuses at each cutoff."""

import itertools

import numpy as np
import pytest

from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.algorithms.sessions.attributes import ItemAttributes
from nightrec.recmodels.members.session import SessionModelMember
from tests.recmodels.visits import simulate_visits

pytestmark = pytest.mark.xdist_group("session_member")


def fit_models_by_stage(monkeypatch):
    """Return the `SessionModel` of each stage of `Recommender.fit`."""
    models = {}
    fit_member = SessionModelMember.fit

    def record_fit(fold, settings, context):
        member = fit_member(fold, settings, context)
        models[context.stage] = member.model
        return member

    monkeypatch.setattr(SessionModelMember, "fit", record_fit)
    Recommender.fit(
        simulate_visits(),
        user="user",
        item="item",
        time="time",
        models={"use": ["session"], "session": {"trees": 5}},
        shelves={},
        evaluation={"max_users": 50},
        compute=Compute(1),
    )
    return models


@pytest.fixture(scope="module")
def models():
    with pytest.MonkeyPatch.context() as monkeypatch:
        return fit_models_by_stage(monkeypatch)


def test_test_fit_reuses_the_validation_trees_with_new_tables(models):
    assert models["validation"].trees is not None
    assert models["test"].trees is models["validation"].trees
    assert models["test"].tables.support.sum() != models["validation"].tables.support.sum()


def test_only_the_final_fit_has_all_trees(models):
    assert len(models["validation"].trees.value) == 2
    assert len(models["final"].trees.value) == 5


def test_trees_are_not_reused_after_an_attribute_is_added(monkeypatch):
    attribute_counts = itertools.count()

    def build_attributes(catalogue):
        item_count = len(catalogue.ids)
        numbers = [np.arange(item_count, dtype=float)] * next(attribute_counts)
        return ItemAttributes.from_arrays(item_count, numbers=numbers)

    monkeypatch.setattr(ItemAttributes, "from_catalogue", build_attributes)

    models = fit_models_by_stage(monkeypatch)

    assert models["test"].trees is not None
    assert models["test"].trees is not models["validation"].trees
