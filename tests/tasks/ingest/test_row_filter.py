"""Tests of type inference and evaluation of `logs.where`."""

import pytest

from tests.tasks.logs import HEADER, create_utc_time


@pytest.mark.parametrize(
    ("where", "expected_items"),
    [
        ("qty > 0", "ab"),
        ("Code = '007'", "a"),
        ("code NOT LIKE 'C%' AND Qty < 10", "a"),
        ("qty > code", "b"),
        ("qty / 4 > 1", "b"),
        ("NOT bot", "ac"),
        ("bot = true", "b"),
        ("time >= '2026-02-01'", "bc"),
    ],
)
def test_column_types_are_inferred_from_the_condition(project, where, expected_items):
    project.write(
        "a.csv",
        "user,item,time,qty,code,bot\n"
        "u,a,31/01/2026,2,007,false\n"
        "u,b,01/02/2026,10,7,TRUE\n"
        "u,c,02/02/2026,-1,C1,no\n",
    )
    project.configure(logs={"where": where}).ingest()
    assert "".join(project.read_events()["item_id"]) == expected_items


@pytest.mark.parametrize(
    "time_template", ["2026-11-{day}", "{day}.11.2026", "{epoch}", "202611{day}"]
)
@pytest.mark.parametrize(
    ("where", "expected_items"),
    [
        ("time <= '2026-11-29'", "ab"),
        ("time = '2026-11-29' AND item != 'z'", "b"),
        ("time > '2026-11-29'", "c"),
        ("time BETWEEN '2026-11-29' AND '2026-11-30'", "bc"),
        ("time LIKE '2026-11-2%'", "ab"),
    ],
)
def test_time_in_any_format_is_compared_as_a_local_time(
    project, time_template, where, expected_items
):
    midnights = {
        day: int(create_utc_time(2026, 11, day - 1, 15).timestamp()) for day in (28, 29, 30)
    }
    times = (time_template.format(day=day, epoch=epoch) for day, epoch in midnights.items())
    rows = (f"u,{item},{time}\n" for item, time in zip("abc", times, strict=True))
    project.write("a.csv", HEADER + "".join(rows))
    project.configure(timezone="Asia/Tokyo", logs={"where": where}).ingest()
    assert "".join(project.read_events()["item_id"]) == expected_items


def test_epoch_time_can_be_compared_with_a_number(project):
    project.write("a.csv", HEADER + "u,a,1700000000\nu,b,1700000005\n")
    assert project.configure(logs={"where": "time > 1700000001 AND item != 'z'"}).ingest().kept == 1


@pytest.mark.parametrize(
    ("where", "types", "expected_items"),
    [
        ("tenant = 9007199254740993", {}, "a"),
        ("added >= '2025-10-01'", {}, "b"),
        ("price != list_price", {}, "b"),
        ("genres != 'Horror'", {"genres": "tags"}, "b"),
    ],
)
def test_columns_are_compared_exactly_in_their_types(project, where, types, expected_items):
    project.write(
        "a.csv",
        "user,item,time,tenant,added,price,list_price,genres\n"
        "u,a,2026-01-01,9007199254740993,21 Jan 2025,10.50,10.5,Horror|Music\n"
        "u,b,2026-01-01,9007199254740992,1 Nov 2025,10,100,Music\n",
    )
    project.configure(logs={"where": where, "types": types}).ingest()
    assert "".join(project.read_events()["item_id"]) == expected_items


def test_result_for_a_row_does_not_depend_on_the_other_rows_of_its_file(project):
    header = "user,item,time,a,b\n"
    project.write("1.csv", header + "u,a,2026-01-01,10,9\n")
    project.write("2.csv", header + "u,b,2026-01-01,10,9\n" + "u,c,2026-01-01,y,x\n" * 3)

    accounting = project.configure(logs={"where": "a > b"}).ingest()

    assert "".join(project.read_events()["item_id"]) == "ab"
    assert accounting.quarantined == 3
