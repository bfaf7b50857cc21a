"""Tests of the tuning flow, and of the use of tuning results in nightly runs."""

from itertools import chain, repeat

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend

from harness.projects import END, Project
from nightrec.flows.tune import tune
from nightrec.recmodels.members.gcfm import GCFMMember
from nightrec.recmodels.members.slim import SlimMember
from nightrec.schemas import layout
from nightrec.schemas.errors import ConfigError

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.xdist_group("tune")]

TUNE_SLIM = {"models": ["slim"], "parallel": 1}
STUDY_DATE = "2025-12-30"


def load_trials(result):
    storage = optuna.storages.JournalStorage(JournalFileBackend(result.journal))
    return optuna.load_study(study_name=result.study, storage=storage).trials


def test_interrupted_study_resumes_without_repeating_a_trial(tmp_path, monkeypatch):
    project = Project.create_shop(tmp_path, tuning=TUNE_SLIM)
    original_fit = SlimMember.fit
    fitted_settings = []
    interruptions = [ConfigError("interrupted")]

    def fit_member_with_one_interruption(fold, settings, context):
        assert context.stage in ("training", "tuning", "validation")
        if context.stage == "tuning":
            if len(fitted_settings) == 2 and interruptions:
                raise interruptions.pop()
            fitted_settings.append(settings)
        return original_fit(fold, settings, context)

    monkeypatch.setattr(SlimMember, "fit", fit_member_with_one_interruption)
    with pytest.raises(ConfigError, match="interrupted"):
        tune(project.path, END, 3)

    result = tune(project.path, END, 3)

    assert len(fitted_settings) == 3
    assert len(set(fitted_settings)) == 3
    assert len(result.trials) == 3
    assert result.trials == [trial.value for trial in load_trials(result)]


def test_trial_with_a_significant_gain_in_both_windows_is_adopted(tmp_path, monkeypatch):
    project = Project.create_shop(tmp_path, tuning=TUNE_SLIM)
    original_fit = SlimMember.fit

    def fit_member_with_no_weights_at_defaults(fold, settings, context):
        l1 = 1e6 if settings == SlimMember.Settings() else 2
        return original_fit(fold, SlimMember.Settings(l1=l1), context)

    monkeypatch.setattr(SlimMember, "fit", fit_member_with_no_weights_at_defaults)

    result = tune(project.path, END, 2)

    default_trial, best_trial = load_trials(result)
    assert result.gain == pytest.approx(best_trial.value - default_trial.value)
    assert 0 < result.gain_low < result.gain
    assert "now in use" in result.format_summary()
    assert result.settings == best_trial.params


@pytest.fixture(scope="module")
def tuned_shop(server, tmp_path_factory):
    """Return a project whose config fixes `slim.l1`, and the project's tuning result."""
    project = Project.create_shop(
        tmp_path_factory.mktemp("tuned"),
        tuning=TUNE_SLIM | {"parallel": 2},
        models={"use": ["slim"], "slim": {"l1": 1.5}},
    )
    return project, tune(project.path, STUDY_DATE, 2)


@pytest.fixture
def first_result(tuned_shop):
    return tuned_shop[1]


@pytest.fixture
def tuned_project(tuned_shop, tmp_path):
    return tuned_shop[0].copy(tmp_path / "shop")


def test_setting_in_the_config_is_not_tuned(first_result):
    assert list(first_result.settings) == ["slim.l2", "slim.half_life_days"]


def test_settings_are_unchanged_without_a_significant_gain(first_result):
    assert first_result.gain_low <= 0
    assert "not kept" in first_result.format_summary()
    assert first_result.settings == load_trials(first_result)[0].params


def test_finished_study_is_returned_without_fitting(tuned_shop, monkeypatch):
    project, first_result = tuned_shop
    monkeypatch.setattr(SlimMember, "fit", None)

    assert tune(project.path, STUDY_DATE, 2) == first_result


def test_run_ignores_a_study_from_a_later_date(tuned_project):
    assert tuned_project.run("2025-12-29").manifest.inputs.tuning is None


def test_later_study_evaluates_the_previous_best_settings(tuned_project, first_result):
    result = tune(tuned_project.path, END, 2)

    assert result.study != first_result.study
    assert first_result.settings in [trial.params for trial in load_trials(result)]


def test_run_uses_the_latest_study_per_member_unless_the_config_overrides_it(
    tuned_project, first_result
):
    def store_result(result, settings):
        """Store `result` with the non-default `settings`, regardless of the best trial."""
        result = result.model_copy(update={"settings": result.settings | settings})
        tuned_project.store.write(layout.get_tuning_result_key(result.study), result.to_bytes())

    store_result(first_result, {"slim.l1": 0.7, "slim.l2": 77.0})
    tuned_project.configure(models={"use": ["slim", "sequence"]}, tuning={"models": ["sequence"]})
    store_result(tune(tuned_project.path, END, 1), {"sequence.l2": 33.0})

    models = tuned_project.run().manifest.models

    assert models["slim"].settings["l1"] == 1.5
    assert models["slim"].settings["l2"] == 77
    assert models["sequence"].settings["l2"] == 33


@pytest.fixture(scope="module")
def gcfm_trials(server, tmp_path_factory):
    """Return six GCFM trials, with the learning rates 0.02 (four trials), 1e-6 and 1e12."""
    project = Project.create_shop(
        tmp_path_factory.mktemp("gcfm"),
        models={"use": ["slim", "gcfm"], "gcfm": {"max_steps": 120}},
        tuning={"models": ["gcfm"], "parallel": 1},
    )
    original_fit = GCFMMember.fit
    learning_rates = chain([0.02] * 4, [1e-6, 1e12], repeat(0.02))

    def fit_member_with_next_learning_rate(fold, settings, context):
        changes = {"max_steps": 1}  # Only the fit for the tuning window is pruned.
        if context.stage == "tuning":
            changes = {"learning_rate": next(learning_rates), "patience": None}
        return original_fit(fold, settings.model_copy(update=changes), context)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GCFMMember, "fit", fit_member_with_next_learning_rate)
        return load_trials(tune(project.path, END, 6))


def test_trial_with_a_higher_intermediate_loss_is_pruned(gcfm_trials):
    assert [trial.state.name for trial in gcfm_trials[:5]] == ["COMPLETE"] * 4 + ["PRUNED"]
    assert len(gcfm_trials[0].intermediate_values) > 3
    assert len(gcfm_trials[4].intermediate_values) == 3


def test_diverging_trial_is_recorded_as_failed_with_its_reason(gcfm_trials):
    assert gcfm_trials[5].state.name == "FAIL"
    assert "diverged" in gcfm_trials[5].user_attrs["failure"]
