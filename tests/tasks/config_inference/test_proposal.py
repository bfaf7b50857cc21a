"""Tests that `init` infers each column's role from the column name and values."""

import json
import tomllib

import pytest

from harness.projects import Project, invoke_cli
from nightrec.schemas.config_file import suggest_name
from nightrec.schemas.errors import DataError
from nightrec.tasks.config_inference.proposal import propose_config
from tests.tasks.file_builders import TYPED_ROWS, build_workbook, build_zip


def format_log(header, row_template, row_count=120):
    """Return a log of `header` and `row_count` rows, one per minute, for 9 users and 13 items.

    The fields of `row_template` are the row index `n`, the user `u`, the item `i`, epoch seconds
    `t`, a rating `r`, a day `d`, a minute `m`, and `member`, an id that only user 0 has.
    """
    rows = (
        row_template.format(
            n=index,
            u=index % 9,
            i=index % 13,
            t=1_772_600_000 + 60 * index,
            r=index % 5 + 1,
            d=index % 20 + 1,
            m=index % 60,
            member="" if index % 9 else "m1",
        )
        for index in range(row_count)
    )
    return "\n".join([header, *rows]).lstrip("\n")


def propose_config_for_file(directory, content):
    """Return the proposal for a file with `content`, and a project that has the proposed config."""
    path = directory / "log"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    proposal = propose_config(str(path), directory)
    project = Project(directory)
    project.path.write_text(proposal.toml)
    return proposal, project


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        (
            "event_date,event_timestamp,user_id,user_pseudo_id,item_id,user_first_touch_timestamp",
            "20260304,{t}000000,{member},p{u},i{i},170000000{u}123456",
            {"user": "user_pseudo_id", "time": "event_timestamp"},
        ),
        (
            "etl_tstamp,derived_tstamp,user_id,domain_userid,ti_sku",
            "2026-03-05 01:00:{m:02},2026-03-04 10:{m:02}:00,NULL,d{u},s{i}",
            {"user": "domain_userid", "item": "ti_sku", "time": "derived_tstamp"},
        ),
        (
            "order_item_id,order_id,customer_unique_id,product_id,rating,weight,score,units,signup",
            "{n},o{u},c{u},p{i},{i}.5,{i}00,{r},{r},2020-01-0{u}",
            {
                "item": "product_id",
                "order": "order_id",
                "rating": "score",
                "weight": None,
                "quantity": "units",
            },
        ),
        (
            "Name,Email,Created at,Lineitem quantity,Lineitem name,Lineitem sku",
            "#{u},c{u}@example.org,2026-03-04 10:{m:02}:00 -0500,{r},Mug {i},S{i}",
            {
                "user": "Email",
                "item": "Lineitem sku",
                "order": "Name",
                "quantity": "Lineitem quantity",
            },
        ),
        (
            "Date,Time,Member_number,gadgetID",
            "{d:02}/03/2026,9:{m:02},{u},{i}",
            {"time": "Date", "time_of_day": "Time", "item": "gadgetID", "time_format": "%d/%m/%Y"},
        ),
        (
            "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE,IMPRESSION",
            "{u},{i},{t},watch,0.{m},{i}|{r}",
            {"weight": "EVENT_VALUE", "shown": "IMPRESSION"},
        ),
        (
            "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,EVENT_VALUE",
            "{u},{i},{t},rate,{r}",
            {"rating": "EVENT_VALUE"},
        ),
        (
            "user_id:token\titem_id:token\ttimestamp:float",
            "{u}\t{i}\t{t}.0",
            {"time": "timestamp:float"},
        ),
        (
            "",
            '{{"session": {u}, "events": [{{"aid": {i}, "ts": {t}000, "type": "clicks"}}]}}',
            {"user": "session", "item": "events.aid", "time": "events.ts", "event": "events.type"},
        ),
    ],
)
def test_proposed_mapping_ingests_every_row(tmp_path, header, row, expected):
    proposal, project = propose_config_for_file(tmp_path, format_log(header, row))
    assert {key: proposal.logs.get(key) for key in expected} == expected
    assert proposal.doubts == {}
    accounting = project.ingest()
    assert accounting.kept + accounting.duplicate == accounting.read == 120


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE\n1,2,1700000000,click\n",
            {"user": "USER_ID", "time": "TIMESTAMP", "event": "EVENT_TYPE"},
        ),
        (
            "196\t242\t3\t881250949\n186\t302\t3\t891717742\n",
            {"columns": ["user", "item", "rating", "time"]},
        ),
        (
            "Orders\n\nCustomer ID;SKU;Qty;Ordered on\n1;a;-2;14.03.2026\n",
            {"user": "Customer ID", "time": "Ordered on", "quantity": "Qty"},
        ),
        (
            '{"user": {"id": 1}, "props": {"sku": "a"}, "ts": 1700000000}\n',
            {"user": "user.id", "item": "props.sku"},
        ),
    ],
)
def test_mapping_is_inferred_from_one_or_two_rows(tmp_path, content, expected):
    proposal, _ = propose_config_for_file(tmp_path, content)
    assert expected.items() <= proposal.logs.items()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("online-retail/2010-12-0*", "quantity", "Quantity"),
        ("movietweetings", "rating", "rating"),
        ("ml-latest-small", "item", "movieId"),
    ],
)
def test_mapping_is_inferred_for_public_logs(public_data, tmp_path, name, key, value):
    proposal = propose_config(str(public_data / name), tmp_path)
    assert proposal.logs[key] == value
    assert len(proposal.events) == 5
    assert "title" in proposal.items


def test_name_column_determined_by_the_user_is_not_the_title(tmp_path):
    proposal, _ = propose_config_for_file(tmp_path, format_log("user,item,name", "{u},{i},Ann {u}"))
    assert not proposal.items


def test_name_column_determined_by_the_item_is_the_title(tmp_path):
    proposal, _ = propose_config_for_file(tmp_path, format_log("user,item,name", "{u},{i},Mug {i}"))
    assert proposal.items["title"] == "name"


def test_proposed_config_retains_only_identified_user_item_events(tmp_path):
    events = [
        ("0", "view", "a"),
        ("0", "view", "b"),
        ("0", "view", "c"),
        ("7", "view", "a"),
        ("8", "login", None),
    ]
    lines = (
        json.dumps({"userId": user, "event": event, "properties": {"sku": item} if item else {}})
        for user, event, item in events
    )
    _, project = propose_config_for_file(tmp_path, "\n".join(lines))
    accounting = project.ingest()
    assert accounting.kept == 1
    assert accounting.anonymous == 3
    assert accounting.filtered == 1


@pytest.fixture(
    params=[
        build_zip({"a/items.csv": "item,title\n007,Mug", "a/log.csv": "user,item\nann,007\nbo,é"}),
        build_workbook(Items=[["item", "title"], ["007", "Mug"]], Log=TYPED_ROWS),
    ],
    ids=["zip", "workbook"],
)
def multi_table_content(request):
    """Return the bytes of a zip archive or workbook with a log and an item table."""
    return request.param


def test_log_is_detected_in_a_multi_table_file(tmp_path, multi_table_content):
    _, project = propose_config_for_file(tmp_path, multi_table_content)
    assert project.ingest().kept == 2


def test_item_table_is_detected_in_a_multi_table_file(tmp_path, multi_table_content):
    proposal, _ = propose_config_for_file(tmp_path, multi_table_content)
    assert proposal.items["title"] == "title"


@pytest.mark.parametrize(
    ("content", "flags", "key"),
    [
        ("user,item,time\nu,a,03/04/2026", ["--time-format", "%d/%m/%Y"], "time_format"),
        ("who,what,when\nu,a,2026-03-04", ["--user", "who", "--item", "what"], "item"),
        (
            format_log("", "{u},2026-03-04 10:{m:02},{i},{r}x,{n}"),
            ["--user", "column1", "--item", "column3"],
            "user",
        ),
    ],
    ids=["date order", "unknown names", "no header"],
)
def test_ambiguous_log_requires_a_disambiguating_cli_option(
    tmp_path, monkeypatch, content, flags, key
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").write_text(content)
    result = invoke_cli("init", "log")
    draft = (tmp_path / "nightrec.toml").read_text()
    assert result.returncode == 3
    assert f"--{key.replace('_', '-')}" in result.stderr
    assert any(key in line and "CHECK" in line for line in draft.splitlines())
    assert tomllib.loads(draft)["logs"]["path"] == "log"
    assert invoke_cli("init", "log", "-o", "resolved.toml", *flags).returncode == 0


def test_init_hint_references_a_cli_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").write_bytes("user,item\nann,café\nbo,thé\n".encode("cp1252"))
    assert "--encoding" in invoke_cli("init", "log").stderr


@pytest.mark.parametrize(
    "content",
    [
        "-- A dump\n" + "INSERT INTO v VALUES (1, 10, '2026-03-04');\n" * 200,
        "<html>\n<p>Sign in, please</p>\n</html>",
    ],
    ids=["sql", "html"],
)
def test_non_tabular_text_is_rejected(tmp_path, content):
    with pytest.raises(DataError, match="Cannot read a table"):
        propose_config_for_file(tmp_path, content)


@pytest.mark.parametrize(
    ("key", "has_suggestion"),
    [
        ("logs.itme", True),
        ("logs.time_zone", True),
        ("gate.length", True),
        ("logs.url", False),
        ("logs.format", False),
        ("lists.limit", False),
    ],
)
def test_suggest_name_matches_only_similar_config_keys(key, has_suggestion):
    valid_keys = ["logs.user", "logs.item", "logs.timezone", "lists.length"]
    assert bool(suggest_name(key, valid_keys)) == has_suggestion
