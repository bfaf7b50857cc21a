"""Tests of the generator that walks the co-visitation table."""

import numpy as np
import pytest

from nightrec.recmodels.members.covisits import CovisitsMember
from nightrec.schemas import TooLittleDataError
from tests.recmodels.training_runs import build_member_request, list_item_ids

MINUTE_DAYS = 1 / 1440


def build_sessions(*item_pairs):
    """Return the rows of five visitors for each of `item_pairs`, who open both within a minute."""
    return [
        (f"visitor-{first}-{index}", item, "view", 2.3 - position * MINUTE_DAYS)
        for first, second in item_pairs
        for index in range(5)
        for position, item in enumerate((first, second))
    ]


def test_second_step_reaches_item_never_visited_with_history():
    rows = [("ann", "printer", "view", 1.2), *build_sessions(("printer", "ink"), ("ink", "paper"))]
    rows += build_sessions(("sofa", "lamp"))

    request = build_member_request(CovisitsMember, rows)

    assert list_item_ids(request, "covisits", 5) == ["ink", "paper"]


def test_latest_history_item_outweighs_older_one():
    sessions = build_sessions(("printer", "ink"), ("sofa", "lamp"))
    for older, latest, expected in (("printer", "sofa", "lamp"), ("sofa", "printer", "ink")):
        rows = [("ann", older, "view", 30.2), ("ann", latest, "view", 1.2), *sessions]

        assert list_item_ids(build_member_request(CovisitsMember, rows), "covisits", 1) == [
            expected
        ]


def test_first_step_weights_history_by_hyperbolic_decay():
    rows = [("ann", "printer", "view", 22.2), ("ann", "sofa", "view", 1.2)]
    request = build_member_request(
        CovisitsMember, rows + build_sessions(("printer", "ink"), ("sofa", "lamp"))
    )
    member = request.members["covisits"]
    weights = {"printer": 1 / (1 + 21 / 7), "sofa": 1}
    history = np.array([weights.get(item, 0) for item in request.fold.catalogue.ids])

    first_step, _ = member._get_steps(request)

    expected = history / history.sum() @ member.table.toarray()
    np.testing.assert_allclose(first_step.toarray()[0], expected, rtol=1e-5)


def test_log_with_dates_only_is_dropped():
    rows = [(user, item, "view", 2) for user in ("ann", "bob") for item in ("printer", "ink")]

    with pytest.raises(TooLittleDataError):
        build_member_request(CovisitsMember, rows)
