import numpy as np
import pytest

from nightrec.recmodels.data.simulator import ShopSize, SimulatedShop

SIZE = ShopSize(users=300, items=100, clicks=8000, days=20)


@pytest.fixture(scope="module")
def shop():
    return SimulatedShop(SIZE)


@pytest.fixture(scope="module")
def events(shop):
    return shop.simulate_events(impressions=True)


def parse_indices(ids):
    return ids.str.slice(1).cast(int).to_numpy()


def assert_probabilities_are_calibrated(probabilities, outcomes):
    for is_in_bin in (probabilities < 0.2, probabilities > 0.5):
        expected = probabilities[is_in_bin].mean()
        assert outcomes[is_in_bin].mean() == pytest.approx(expected, abs=0.07)


def test_click_count_is_near_the_requested_size(events):
    assert (events["event"] == "click").sum() == pytest.approx(SIZE.clicks, rel=0.15)


def test_click_rates_match_the_preference_probabilities(shop, events):
    preference = shop.compute_preference(np.arange(SIZE.users))
    probabilities = preference[parse_indices(events["user"]), parse_indices(events["item"])]
    assert_probabilities_are_calibrated(probabilities, (events["event"] == "click").to_numpy())


def test_impression_rates_match_the_exposure_probabilities(shop, events):
    is_shown = np.zeros((SIZE.users, SIZE.items), bool)
    is_shown[parse_indices(events["user"]), parse_indices(events["item"])] = True
    assert_probabilities_are_calibrated(shop.compute_exposure(np.arange(SIZE.users)), is_shown)
