import numpy as np
import pytest

from nightrec.recmodels.data.negative_sampling import sample_negatives

LABELS = np.arange(20_000) % 10 == 0


def test_every_positive_is_selected_with_weight_one():
    is_selected, weights = sample_negatives(LABELS, 0.2, np.random.default_rng(0))
    assert is_selected[LABELS].all()
    assert (weights[LABELS] == 1).all()


def test_weights_of_selected_negatives_sum_to_the_negative_count():
    is_selected, weights = sample_negatives(LABELS, 0.2, np.random.default_rng(0))
    assert weights[is_selected & ~LABELS].sum() == pytest.approx((~LABELS).sum(), rel=0.05)
