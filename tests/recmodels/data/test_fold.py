from nightrec.recmodels.data import codec
from tests.recmodels.data.log_builders import build_fold


def test_an_event_at_the_cutoff_is_excluded_from_the_fold():
    fold = build_fold([("a", "before", 0), ("a", "at_cutoff", 5)], cutoff_day=5)
    assert fold.catalogue.ids.to_list() == ["before"]
    assert fold.users.liked.nnz == 1


def test_events_after_the_cutoff_do_not_change_the_serialized_fold():
    past_rows = [("b", "y", 0), ("c", "z", 1), ("c", "y", 2)]
    later_rows = [("a", "x", 3), ("b", "a", 4)]
    expected = codec.encode(build_fold(past_rows, cutoff_day=3)).data
    assert codec.encode(build_fold(past_rows + later_rows, cutoff_day=3)).data == expected
