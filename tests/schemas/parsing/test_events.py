"""Tests of the conversion of ratings and impressions to events."""

import pytest

from nightrec.recmodels.data.user_batch import DISLIKED, SHOWN


def load_event_log(project):
    run, dataset = project.load_dataset()
    return dataset.events.load(run)


@pytest.mark.parametrize(
    ("row_index", "expected_strength", "is_dislike"),
    [(0, 0, True), (1, 1, False), (2, 1, False)],
    ids=["negative", "positive", "NaN"],
)
def test_only_a_negative_rating_is_a_dislike(project, row_index, expected_strength, is_dislike):
    rows = [f"u,i{rating},2025-12-30,{rating}\n" for rating in ("-10", "5", "NaN")]
    project.write("a.csv", "user,item,time,stars\n" + "".join(rows))

    log = load_event_log(project.configure(logs={"rating": "stars"}))

    assert log.strength[row_index] == expected_strength
    assert bool(log.flags[row_index] & DISLIKED) == is_dislike


def test_shown_column_adds_an_impression_for_each_item(project):
    project.write("a.csv", "user,item,time,IMPRESSION\nu,a,2025-12-30,b|c\nv,b,2025-12-30,\n")

    log = load_event_log(project.configure(logs={"shown": "IMPRESSION"}))

    assert log.user_ids[log.user].to_list() == ["u", "u", "u", "v"]
    assert log.item_ids[log.item].to_list() == ["a", "b", "c", "b"]
    assert log.strength.tolist() == [1, 0, 0, 1]
    assert (log.flags == SHOWN).tolist() == [False, True, True, False]
