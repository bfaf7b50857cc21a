"""Tests of GCFM at the nightly settings on a planted rule among noise fields and main effects."""

import numpy as np
import polars as pl
import pytest
from scipy import special

from nightrec.recmodels import GCFM, Compute
from nightrec.recmodels.members.gcfm import NightlyGCFMSettings

pytestmark = pytest.mark.xdist_group("gcfm")

CANDIDATES_PER_USER = 10
NUMERIC_FIELD_COUNT = 20
RULE_LOGIT = 2.5


def generate_candidates(user_count, seed):
    """Return features, labels and user indices. Only conservative x bond is an interaction."""
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(user_count), CANDIDATES_PER_USER)
    numbers = rng.normal(size=(len(users), NUMERIC_FIELD_COUNT))
    risks = rng.choice(["conservative", "balanced", "aggressive"], user_count)[users]
    categories = rng.choice(["bond", "stock", "fund", "option"], len(users))
    main_effects = 1.2 * numbers[:, 0] + np.abs(numbers[:, 1]) + 1.5 * (categories == "stock")
    matches_rule = (risks == "conservative") & (categories == "bond")
    probabilities = special.expit(main_effects + RULE_LOGIT * matches_rule - 3)
    frame = pl.DataFrame(numbers).with_columns(risk=risks, category=categories)
    return frame, rng.random(len(users)) < probabilities, users


@pytest.fixture(scope="module")
def model():
    frame, labels, users = generate_candidates(700, seed=0)
    settings = NightlyGCFMSettings().model_dump(exclude={"max_fields"})
    return GCFM(compute=Compute(threads=1), **settings).fit(frame, labels, groups=users)


@pytest.fixture(scope="module")
def matching_rows():
    frame, _, _ = generate_candidates(1, seed=1)
    return frame.with_columns(risk=pl.lit("conservative"), category=pl.lit("bond"))


def test_predictions_follow_the_planted_rule(model, matching_rows):
    def predict_mean_logit(risk, category):
        frame = matching_rows.with_columns(risk=pl.lit(risk), category=pl.lit(category))
        return special.logit(model.predict_proba(frame)).mean()

    bond_gap = predict_mean_logit("conservative", "bond") - predict_mean_logit("balanced", "bond")
    fund_gap = predict_mean_logit("conservative", "fund") - predict_mean_logit("balanced", "fund")

    assert bond_gap - fund_gap > RULE_LOGIT / 2


def test_planted_rule_leads_the_explanations(model, matching_rows):
    leading = model.explain(matching_rows).group_by("row").first()

    rule = leading.filter(
        field="risk", field_value="conservative", neighbour="category", neighbour_value="bond"
    )
    assert rule.height >= 0.8 * matching_rows.height
    assert (rule["contribution"] > 0).all()
