"""Tests of reading JSON files, and of dotted paths into cells that contain serialized JSON."""

import json
import tomllib

import polars as pl
import pytest

from nightrec.schemas.errors import ConfigError, DataError
from nightrec.tasks.config_inference.proposal import propose_config
from nightrec.tasks.ingest.snapshots import read_table
from nightrec.tasks.readers import text
from nightrec.tasks.readers.source_discovery import list_sources
from tests.tasks.file_builders import build_workbook

RATED_EVENT = {"user": "ann", "item": "a", "time": "2026-03-14", "rating": "4.5"}
LONG_ID = "9007199254740993123456"
LOGS = {"item": "properties.video.id", "weight": "properties.seconds"}
CELLS = [
    f'{{"video": {{"id": {LONG_ID}}}, "seconds": 3}}',
    '{"video": {"id": "007"},\n "seconds": 1.5}',
    '{"video": {"id": "cut',
]


def build_rows(cells):
    return pl.DataFrame({"user": "ann", "time": "2026-01-01", "properties": cells})


def write_log(project, file_format):
    rows = build_rows(CELLS)
    if file_format == "json":
        project.write("a.json", rows.write_ndjson())
    elif file_format == "xlsx":
        project.write("a.xlsx", build_workbook(Log=[rows.columns, *rows.rows()]))
    else:
        project.write(f"a.{file_format}", rows)


@pytest.mark.parametrize("file_format", ["csv", "parquet", "json", "xlsx"])
def test_dotted_path_reads_exact_values_from_json_text(project, file_format):
    write_log(project, file_format)
    project.configure(logs=LOGS).ingest()
    assert project.read_events().select("item_id", "weight").rows() == [("007", 1.5), (LONG_ID, 3)]


def test_malformed_json_is_quarantined_with_its_row(project):
    write_log(project, "csv")
    project.configure(logs=LOGS).ingest()
    expected = [(4, "no valid JSON object in `properties`")]
    assert project.read_quarantine().select("row", "reason").rows() == expected


def test_empty_cell_is_a_null_field(project):
    project.write("a.csv", build_rows(['{"n": 2}', "", "NULL"]).with_row_index("item"))
    project.configure(logs={"weight": "properties.n"}).ingest()
    assert project.read_events()["weight"].to_list() == [2, None, None]


def test_each_element_of_a_list_in_a_cell_is_an_event(project):
    project.write("a.csv", build_rows(['[{"sku": "a", "n": 1}, {"sku": "b", "n": 2}]']))
    project.configure(logs={"item": "properties.sku", "quantity": "properties.n"}).ingest()
    assert project.read_events().select("item_id", "quantity").rows() == [("a", 1), ("b", 2)]


def test_json_file_can_mix_objects_and_encoded_objects(project):
    values = [{"sku": "a"}, '{"sku": "b"}']
    records = [{"user": "ann", "time": "2026-01-01", "properties": value} for value in values]
    project.write("a.json", json.dumps(records))
    assert project.configure(logs={"item": "properties.sku"}).ingest().kept == 2


def test_header_below_a_title_is_detected_by_the_json_column_name(project):
    cell = json.dumps({"user": "Total", "item": "a", "time": 1_700_000_000})
    project.write("a.tsv", f"Export\tMarch\nid\tpayload\n1\t{cell}\n")
    logs = {role: f"payload.{role}" for role in ("user", "item", "time")}
    assert project.configure(logs=logs).ingest().kept == 1


def test_misspelt_field_is_rejected_with_a_suggestion(project):
    write_log(project, "csv")
    with pytest.raises(ConfigError, match=r"Did you mean `properties\.video\.id`"):
        project.configure(logs={"item": "properties.vidoe.id"}).ingest()


def test_item_table_reads_a_title_from_json_text(project):
    project.write("a.csv", pl.DataFrame({"item": ["a"], "meta": ['{"name": "Mug"}']}))
    project.configure(items={"path": "logs", "id": "item", "title": "meta.name"})
    table = project.config.items
    assert read_table(table, list_sources(table))[0]["meta.name"].to_list() == ["Mug"]


def test_dotted_path_reads_postgres_jsonb(project, postgres):
    postgres.execute('CREATE TABLE events ("user" text, time date, properties jsonb)')
    for cell in CELLS[:2]:
        postgres.execute(f"INSERT INTO events VALUES ('ann', '2026-01-01', '{cell}')")
    source = {"path": None, "url_env": "SHOP_DB", "table": "events"}
    project.configure(logs=LOGS | source).ingest()
    assert project.read_events().select("item_id", "weight").rows() == [("007", 1.5), (LONG_ID, 3)]


def test_lines_that_do_not_decode_to_an_object_are_quarantined(project):
    project.write("a.jsonl", "\n".join([json.dumps(RATED_EVENT), '{"a":' * 100_000, "[1]"]))
    assert project.ingest().quarantined == 2


def test_values_are_read_verbatim_regardless_of_types_in_other_rows(project):
    items = ["1.1", "1.10", "9007199254740993.0", "9" * 45, '"17850.0"', "true", '["x"]']
    unused_values = ["NaN", "[]", '{"a": 1}', '"\\ud800"', "1", '[1, {"a": 2}]', "null"]
    lines = [
        f'{{"user": "u", "item": {item}, "time": 1700000000, "unused": {unused_value}}}'
        for item, unused_value in zip(items, unused_values, strict=True)
    ]
    project.write("a.jsonl", "\n".join([lines[0], '{"user": "u', "", *lines[1:], "{}{}"]))
    project.ingest()
    expected_ids = ["1.1", "1.10", "17850.0", "9007199254740993", "9" * 45, "true", "x"]
    assert project.read_events()["item_id"].to_list() == expected_ids
    assert project.read_quarantine()["row"].to_list() == [2, 10]


def test_omitted_field_with_a_similar_name_in_the_file_raises_config_error(project):
    project.write("a.json", json.dumps(RATED_EVENT))
    with pytest.raises(ConfigError, match="Did you mean `rating`"):
        project.configure(logs={"rating": "ratng"}).ingest()


def test_omitted_field_is_null(project):
    project.configure(logs={"rating": "rating", "event": "type"}, events={"weights": {"buy": 1}})
    project.write("a.json", json.dumps(RATED_EVENT))
    project.write("b.json", json.dumps({"user": "u", "type": "login", "time": 1_700_000_000}))
    project.write("c.json", json.dumps({"user": "u", "type": "Buy", "time": 1_700_000_000}))
    accounting = project.ingest()
    assert accounting.kept == 1
    assert accounting.filtered == 1  # A login needs no item.
    assert accounting.quarantined == 1  # A purchase does.


def test_array_that_spans_blocks_is_rejected_until_it_is_complete(project, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 200)
    content = json.dumps([RATED_EVENT | {"item": item} for item in range(50)])
    project.write("a.json", content[:-1])
    with pytest.raises(DataError, match="still being written"):
        project.ingest()
    project.write("a.json", content)
    assert project.ingest().kept == 50


@pytest.mark.parametrize(
    "template", ["// Exported today\n{}", "```json\n{}\n```\n", "# Sales\n\n{}"]
)
@pytest.mark.parametrize("is_array", [False, True])
def test_comments_and_code_fences_around_json_are_skipped(project, template, is_array):
    items = [f"#{index} // a" for index in range(3)]
    records = [{"user": "u", "item": item, "time": "2026-01-01"} for item in items]
    body = json.dumps(records, indent=1) if is_array else "\n".join(map(json.dumps, records))
    project.write("all.json", template.format(body))
    assert project.ingest().read == 3
    assert project.read_events()["item_id"].to_list() == items


def test_field_name_with_control_characters_round_trips_through_a_proposed_config(project):
    field_name = 'é "\\\x1b\x7f.user'
    path = project.write("log", json.dumps({field_name: "u", "item": "a", "event": "shown"}))
    toml = propose_config(str(path), project.directory, "utf-8", None, None).toml
    assert tomllib.loads(toml)["logs"]["user"] == field_name


def test_proposed_config_emits_each_comment_in_the_matching_section(project):
    path = project.write("log", json.dumps({"user": "u", "item": "a", "event": "shown"}))
    toml = propose_config(str(path), project.directory, "utf-8", None, None).toml
    assert '["shown"] # Shown' in toml
    assert toml.index("[logs]") < toml.index("# time =") < toml.index("\n[events]")
