"""Tests of the hooks of a plugin that subclasses `Member`, and of the role base classes."""

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels.members import Feature, FeatureMember, Member, registry
from nightrec.recmodels.members.gcfm import GCFMMember
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.members.stack import StackMember
from nightrec.recmodels.members.trending import TrendingMember
from tests.recmodels.training_runs import build_config, get_shop_events, run_training

pytestmark = pytest.mark.xdist_group("member_base")


class FeaturePlugin(Member):
    window_count: int
    upstream_names: list[str]

    name = "plugin"
    role = "features"
    needs = ("slim",)

    @staticmethod
    def observe(request, truth):
        return pl.DataFrame({"users": [len(request.users)]})

    @classmethod
    def fit(cls, fold, settings, context):
        return cls(len(context.evidence), list(context.upstream))

    def carried(self, moves):
        return self

    def features(self, request, pairs):
        scores = request.member(SlimMember).pair_scores(request, pairs)
        return [Feature("root_slim", np.sqrt(np.abs(scores)))]


@pytest.fixture(scope="module")
def plugin_run():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "BUILT_IN", [*registry.BUILT_IN, FeaturePlugin])
        registry.load_member_classes.cache_clear()
        try:
            return run_training(get_shop_events(), build_config("plugin", "stack"))
        finally:
            registry.load_member_classes.cache_clear()


def test_plugin_receives_its_declared_dependencies(plugin_run):
    assert plugin_run.members["plugin"].upstream_names == ["slim"]


def test_plugin_receives_evidence_from_the_windows_before_the_test_window(plugin_run):
    assert plugin_run.members["plugin"].window_count == 4


def test_plugin_features_are_passed_to_the_ranker(plugin_run):
    assert "root_slim" in plugin_run.members["stack"].feature_names


def test_fit_retains_ids_only_if_the_member_supports_warm_start(plugin_run):
    fits = plugin_run.splits["final"].fits

    assert fits["plugin"].ids is not None
    assert fits["trending"].ids is None


def test_member_without_observe_has_no_evidence_key():
    assert SlimMember.get_evidence_key() is None


def test_members_share_an_evidence_key_only_if_they_share_observe():
    assert GCFMMember.get_evidence_key() == StackMember.get_evidence_key()
    assert GCFMMember.get_evidence_key() != TrendingMember.get_evidence_key()


def test_feature_member_without_features_cannot_be_instantiated():
    class Incomplete(FeatureMember):
        @classmethod
        def fit(cls, fold, settings, context):
            return cls()

    with pytest.raises(TypeError, match="abstract method 'features'"):
        Incomplete()
