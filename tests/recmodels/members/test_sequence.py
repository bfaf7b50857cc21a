from nightrec.recmodels.members.sequence import SequenceMember
from tests.recmodels.training_runs import build_fold, fit_default_member

CASE, PHONE = range(2)


def test_weights_are_directed_from_the_earlier_item_to_the_later_item():
    rows = []
    for user in range(1, 40):
        rows += [(f"u{user}", "phone", user + 9), (f"u{user}", "case", user)]

    weights = fit_default_member(SequenceMember, build_fold(rows)).weights.toarray()

    assert weights[PHONE, CASE] > 0.01
    assert weights[CASE, PHONE] < 0.01
