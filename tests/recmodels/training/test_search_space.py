from harness.projects import Project
from nightrec.recmodels.algorithms.graph_bo.space import Axis
from nightrec.recmodels.training.plan import TrainingPlan, apply_tuned_settings, get_member_names
from nightrec.recmodels.training.search_space import build_search_space
from nightrec.schemas import ModelConfig


def test_default_search_space_covers_the_always_tuned_members(tmp_path):
    config = Project.create_shop(tmp_path, models="all").config
    member_names = get_member_names(build_search_space(config))
    assert member_names == {"slim", "sequence", "covisits", "item_graph", "gcfm", "stack"}


def test_default_search_space_has_the_half_life_of_each_collaborative_member():
    half_lives = {f"{name}.half_life_days" for name in ("slim", "sequence", "item_graph")}
    assert half_lives <= build_search_space(ModelConfig()).keys()


def test_automatic_member_is_tuned_without_a_ranker_only_on_request():
    config = ModelConfig(models={"use": ["slim"]})
    assert get_member_names(build_search_space(config)) == {"slim"}
    assert list(build_search_space(config, ["item_graph"])) == ["item_graph.half_life_days"]


def test_tuned_half_life_reaches_the_settings_of_the_item_graph():
    config = apply_tuned_settings(ModelConfig(), {"item_graph.half_life_days": 9.0})
    assert TrainingPlan.from_config(config).settings["item_graph"].half_life_days == 9


def test_half_lives_that_end_with_no_decay_form_a_path_graph():
    distribution = build_search_space(ModelConfig())["slim.half_life_days"]
    assert distribution.choices[-1] is None
    assert Axis("half_life_days", distribution).is_ordered
