"""Tests of reading source tables from PostgreSQL, SQLite and Delta Lake."""

import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from harness.databases import PASSWORD, Database, run_pgbouncer
from harness.projects import Project, get_small_shop
from harness.services import find_free_port, wait_until
from nightrec.schemas.errors import ConfigError, DatabaseError, DataError
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.config_inference.proposal import propose_config
from nightrec.tasks.databases import sql
from nightrec.tasks.event_store import ledger
from nightrec.tasks.ingest.snapshots import Snapshots
from nightrec.tasks.readers.databases import create_database_source

TABLE = {"path": None, "url_env": "SHOP_DB", "table": "events"}
DELTA_OPTIONS = {"AWS_ALLOW_HTTP": "true"}
START = datetime(2026, 1, 1)


def create_hourly_rows(ids):
    """Create one event for each of `ids`, timestamped `id` hours after START."""
    rows = [
        (row_id, f"u{row_id % 7}", f"i{row_id}", START + timedelta(hours=row_id)) for row_id in ids
    ]
    return pl.DataFrame(rows, ["id", "user", "item", "time"], orient="row")


@pytest.fixture(params=["postgres", "sqlite"])
def database(request, tmp_path, monkeypatch):
    if request.param == "postgres":
        return request.getfixturevalue("postgres")
    url = f"sqlite:///{tmp_path}/shop.db"
    monkeypatch.setenv("SHOP_DB", url)
    return Database(url)


def read_query(query):
    source = create_database_source(SourceConfig(url_env="SHOP_DB", query=query))
    with source.open_local_copy() as path:
        return pl.read_parquet(path)


def create_later_rows(ids):
    """Return rows that reuse `ids`, and are timestamped 1000 + `id` hours after START."""
    return create_hourly_rows(1000 + row_id for row_id in ids).with_columns(pl.col("id") - 1000)


@pytest.fixture
def locked_sqlite(tmp_path, monkeypatch):
    """Yield a subprocess that holds an exclusive lock on `SHOP_DB` until stdin is closed."""
    url = f"sqlite:///{tmp_path}/shop.db"
    monkeypatch.setenv("SHOP_DB", url)
    Database(url).load("events", create_hourly_rows(range(10)))
    script = (
        "import sqlite3, sys; connection = sqlite3.connect(sys.argv[1]); "
        "connection.execute('BEGIN EXCLUSIVE'); print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", script, tmp_path / "shop.db"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        yield writer


def read_newest_item_snapshot(project):
    snapshots = Snapshots(project.store, "items", project.config.items)
    return snapshots.read_rows(snapshots.keys[-1]).select("item", "title", "category")


def test_database_tables_are_ingested_like_the_same_rows_in_files(database, tmp_path):
    shop, events = get_small_shop()
    duplicate_rows = events.head(3)
    anonymous_rows = events.head(2).with_columns(user=None)
    bad_row = events.head(1).with_columns(item=None)
    events = pl.concat([events, duplicate_rows, anonymous_rows, bad_row], how="vertical_relaxed")
    file_project = Project.create_shop(tmp_path / "files", change=lambda _: events)
    database.load("events", events)
    database.load("Item List", shop.build_item_table())
    items = {**TABLE, "table": None, "query": 'SELECT * FROM "Item List";'}
    project = Project(tmp_path / "tables", **file_project.document)

    accounting = project.configure(logs=TABLE, items=items).ingest()

    assert accounting == file_project.ingest().model_copy(update={"skipped": 0})
    assert accounting.duplicate >= 3
    assert accounting.anonymous == 2
    assert accounting.quarantined == 1
    assert project.read_events().equals(file_project.read_events())
    assert read_newest_item_snapshot(project).equals(read_newest_item_snapshot(file_project))


@pytest.mark.parametrize("cursor", ["id", "time"])
def test_incremental_read_starts_at_the_look_back_period(database, project, cursor):
    database.load("events", create_hourly_rows(row_id for row_id in range(240) if row_id != 225))
    assert project.configure(logs={**TABLE, "cursor": cursor}).ingest().kept == 239
    late_row = create_hourly_rows([225])
    tied_row = create_hourly_rows([239]).with_columns(user=pl.lit("another"))
    database.load("events", pl.concat([late_row, tied_row, create_hourly_rows(range(240, 264))]))

    accounting = project.ingest()

    assert accounting.kept == 26
    assert accounting.read == 26 + 24
    assert project.ingest().kept == 0
    assert project.read_events().height == 265


def test_row_of_a_transaction_that_commits_late_is_read(postgres, project):
    postgres.load("events", create_hourly_rows(range(100)))
    project.configure(logs={**TABLE, "cursor": "id"})
    with postgres.connect(autocommit=False) as connection, connection.cursor() as cursor:
        cursor.execute("INSERT INTO events VALUES (100, 'slow', 'x', '2026-01-05 04:00')")
        postgres.load("events", create_hourly_rows(range(101, 110)))
        assert project.ingest().kept == 109
        connection.commit()
    assert project.ingest().kept == 1


def test_sequence_reset_after_deleting_all_rows_triggers_a_full_read(database, project):
    database.load("events", create_hourly_rows(range(100, 200)))
    project.configure(logs={**TABLE, "cursor": "id"}).ingest()
    database.execute("DELETE FROM events")
    database.load("events", create_hourly_rows(range(200, 210)).with_columns(id=pl.int_range(10)))
    assert project.ingest().kept == 10


@pytest.mark.parametrize(
    ("delete_condition", "reused_ids"),
    [
        pytest.param("id >= 0", range(230), id="longer refill"),
        pytest.param("id >= 0", range(200), id="equal refill"),
        pytest.param("id >= 100", range(100, 230), id="restored backup"),
        pytest.param("id < 5", range(5), id="reset sequence after a purge"),
        pytest.param("id < 0", range(5), id="reset sequence without a key"),
    ],
)
def test_rows_with_reused_ids_are_read(database, project, delete_condition, reused_ids):
    database.load("events", create_hourly_rows(range(150)))
    project.configure(logs={**TABLE, "cursor": "id"}).ingest()
    database.load("events", create_hourly_rows(range(150, 200)))
    project.ingest()
    database.execute(f"DELETE FROM events WHERE {delete_condition}")
    database.load("events", create_later_rows(reused_ids))

    assert project.ingest().kept == len(reused_ids)


def test_backfilled_rows_are_read_with_a_time_cursor(database, project):
    database.load("events", create_hourly_rows(range(100, 200)))
    project.configure(logs={**TABLE, "cursor": "time"}).ingest()
    database.load("events", create_hourly_rows(range(50)))

    assert project.ingest().kept == 50


def test_overwritten_delta_table_is_read_again(project, tmp_path):
    root = str(tmp_path / "lake")
    write_deltalake(root, create_hourly_rows(range(100)).to_arrow())
    project.configure(logs={"path": root, "cursor": "id"}).ingest()
    write_deltalake(root, create_later_rows(range(120)).to_arrow(), mode="overwrite")

    assert project.ingest().kept == 120


@pytest.mark.parametrize("cursor", ["id", "time", "day"])
def test_purges_and_single_row_changes_cause_no_full_read(database, project, cursor):
    def load_rows(ids):
        database.load("events", create_hourly_rows(ids).with_columns(day=pl.col("time").dt.date()))

    load_rows(range(240))
    project.configure(logs={**TABLE, "cursor": cursor}).ingest()
    for end in (240, 264):
        database.execute(
            f"DELETE FROM events WHERE id < {end - 220} OR id = {end - 25}",
            f"UPDATE events SET item = 'other' WHERE id = {end - 24}",
        )
        load_rows(range(end, end + 24))

        assert project.ingest().read <= 72


def test_watermark_without_row_digests_is_upgraded_by_an_incremental_read(database, project):
    def remove_row_digests(file_ledger):
        for record in file_ledger.files.values():
            record.mark = ledger.Watermark(of=record.mark.of, literal=record.mark.literal)

    database.load("events", create_hourly_rows(range(100)))
    project.configure(logs={**TABLE, "cursor": "id"}).ingest()
    ledger.update_ledger(project.store, remove_row_digests)
    database.load("events", create_hourly_rows([100]))
    assert project.ingest().read == 26
    database.load("events", create_later_rows(range(3)))

    assert project.ingest().kept == 3


POSTGRES_VALUES = {
    "1234519.99::money": "1234519.99",
    "(-19.99)::price": "-19.99",
    "4000000000::oid": "4000000000",
    "'infinity'::date": None,
    "'-infinity'::day": None,
    "'infinity'::timestamp": None,
    "'-infinity'::timestamptz": None,
    "'0044-03-15 BC'::date": None,
    "'5874897-01-01'::date": None,
    "'9999-12-31'::date": date(9999, 12, 31),
    "'NaN'::numeric": None,
    "'1 day 00:10:30.5'::interval": 87030.5,
    "'09:30'::time": "09:30:00",
    "'sad'::mood": "sad",
    "'ab'::char(4)": "ab",
    """'{"video": {"id": 7}}'::jsonb""": '{"video": {"id": 7}}',
    "ROW(1, 'a')::pair": '{"n":1,"s":"a"}',
    "ARRAY[19.99::money, NULL]": ["19.99", None],
    "ARRAY[19.99::price]": ["19.99"],
    "ARRAY[4000000000::oid]": ["4000000000"],
    "ARRAY['infinity', '2026-01-02']::day[]": [None, date(2026, 1, 2)],
    "ARRAY['1 minute'::interval]": [60.0],
    "ARRAY[1.50, 'NaN']": ["1.50", None],
    "ARRAY[ROW(1, 'a')::pair]": '[{"n":1,"s":"a"}]',
    """ARRAY['{"n": 1}'::jsonb]""": '[{"n": 1}]',
    "ARRAY[['a', 'b'], ['c', 'd']]": ["a", "b", "c", "d"],
    "'{}'::mood[]": [],
    "NULL::uuid[]": None,
}


def test_postgres_values_are_converted_to_the_expected_python_values(postgres):
    postgres.execute(
        "CREATE DOMAIN price AS money",
        "CREATE DOMAIN day AS date",
        "CREATE TYPE mood AS ENUM ('sad')",
        "CREATE TYPE pair AS (n integer, s text)",
    )
    columns = (f"{value} AS c{index}" for index, value in enumerate(POSTGRES_VALUES))

    row = read_query(f"SELECT {', '.join(columns)}").row(0)

    assert dict(zip(POSTGRES_VALUES, row, strict=True)) == POSTGRES_VALUES


@pytest.mark.parametrize(
    ("cursor_sql", "special_value"),
    [
        ("(2147483600 + id)::oid", "NULL"),
        ("id::numeric(20)", "'NaN'"),
        ("id::float8", "'Infinity'"),
        ("time", "'infinity'"),
        ("time::timestamptz", "'-infinity'"),
        ("time::date", "'infinity'"),
    ],
)
def test_incremental_read_resumes_for_each_postgres_cursor_type(
    postgres, project, cursor_sql, special_value
):
    postgres.load("events", create_hourly_rows(range(240)))
    query = f"SELECT *, CASE WHEN id = 9 THEN {special_value} ELSE {cursor_sql} END c FROM events"
    project.configure(logs={**TABLE, "table": None, "query": query, "cursor": "c"})
    assert project.ingest().kept == 240
    postgres.load("events", create_hourly_rows(range(240, 250)))

    accounting = project.ingest()

    assert accounting.kept == 10
    assert accounting.read < 60


def test_event_with_an_infinite_time_is_quarantined(postgres, project):
    postgres.load("events", create_hourly_rows(range(300)))
    postgres.execute("UPDATE events SET time = 'infinity' WHERE id = 5")

    assert project.configure(logs={**TABLE, "cursor": "id"}).ingest().quarantined == 1


@pytest.mark.parametrize(
    ("encoding", "text"), [("LATIN1", "José"), ("WIN1252", "€uro"), ("SQL_ASCII", "Zoë 東")]
)
def test_text_is_transcoded_from_the_database_encoding(postgres, monkeypatch, encoding, text):
    monkeypatch.setenv("SHOP_DB", f"{postgres.create_sibling(encoding).url}?client_encoding=LATIN2")

    rows = read_query(f"SELECT convert_from('\\x{text.encode().hex()}', 'UTF8') AS name")

    assert rows.item() == text


def test_invalid_sql_ascii_text_raises_an_error_with_a_valid_sql_hint(postgres, monkeypatch):
    database = postgres.create_sibling("SQL_ASCII")
    database.execute("CREATE TABLE users AS SELECT E'Jos\\xe9' AS name")
    monkeypatch.setenv("SHOP_DB", database.url)

    with pytest.raises(DataError, match="22021") as raised:
        read_query("SELECT name FROM users")

    remedy = re.search(r"convert_from.*\)", str(raised.value))[0].replace("COLUMN", "name")
    assert read_query(f"SELECT {remedy} FROM users").item() == "José"


@pytest.mark.skipif(not shutil.which("pgbouncer"), reason="needs pgbouncer")
def test_concurrent_reads_through_pgbouncer_return_isolated_results(postgres, monkeypatch):
    queries = [f"SELECT {index} AS c{index}" for index in range(24)]
    with run_pgbouncer(postgres.url) as url, ThreadPoolExecutor(6) as pool:
        monkeypatch.setenv("SHOP_DB", url)

        results = [rows.to_dicts() for rows in pool.map(read_query, queries)]

    assert results == [[{f"c{index}": index}] for index in range(24)]


def test_read_waits_for_a_locked_sqlite_file(locked_sqlite):
    threading.Timer(0.5, locked_sqlite.stdin.close).start()

    assert read_query("SELECT * FROM events").height == 10


def test_sqlite_lock_timeout_raises_database_error(locked_sqlite, monkeypatch):
    monkeypatch.setattr(sql, "SQLITE_BUSY_TIMEOUT_SECONDS", 0.05)

    with pytest.raises(DatabaseError, match="was locked by a writer"):
        read_query("SELECT * FROM events")


def test_statement_timeout_error_includes_the_sqlstate(postgres):
    query = "SELECT pg_sleep(30)::text"
    postgres.execute(
        f"ALTER DATABASE {postgres.url.rpartition('/')[2]} SET statement_timeout = 700"
    )

    with pytest.raises(DatabaseError, match=r"SQLSTATE 57014 \(a statement timeout"):
        read_query(query)


def test_database_error_omits_row_values(postgres):
    postgres.execute("CREATE TABLE notes AS SELECT 'alice does not exist' AS note")

    with pytest.raises(DatabaseError, match="22P02") as raised:
        read_query("SELECT note::integer FROM notes")

    assert "alice" not in str(raised.value)


def test_missing_table_raises_config_error(database):
    database.execute("CREATE TABLE other (id integer)")

    with pytest.raises(ConfigError, match=r'says: (no such table: |relation ")events'):
        read_query("SELECT * FROM events")


def test_postgres_uuid_numeric_and_timestamptz_are_read_losslessly(postgres, project):
    postgres.execute(
        'CREATE TABLE events ("user" uuid, item numeric, time timestamptz, rating numeric)',
        "INSERT INTO events VALUES ('80000000-0000-0000-0000-000000000005', "
        "123456789012345678901234567890, '2026-03-04 10:00+01', 4.5)",
        "ALTER TABLE events ADD COLUMN unused point DEFAULT '(1,2)'",
    )
    project.configure(logs={**TABLE, "rating": "rating"}, timezone="Asia/Tokyo").ingest()
    user, item, time, rating = project.read_events().row(0)
    assert user == "80000000-0000-0000-0000-000000000005"
    assert item == "1234567890" * 3
    assert time.hour == 9
    assert rating == 4.5


def test_retry_after_a_missing_column_error_reads_every_new_row(database, project):
    database.load("events", create_hourly_rows(range(50)))
    project.configure(logs={**TABLE, "cursor": "id"}).ingest()
    database.load("events", create_hourly_rows(range(50, 150)))
    database.execute("ALTER TABLE events RENAME COLUMN item TO sku")
    with pytest.raises(DataError, match=r"\$SHOP_DB \(events\) has no column `item`.*sku"):
        project.ingest()
    database.execute("ALTER TABLE events RENAME COLUMN sku TO item")
    assert project.ingest().kept == 100


def test_retry_after_a_dropped_connection_reads_every_row(postgres, project):
    postgres.load("events", create_hourly_rows(range(5000)))
    postgres.execute(
        "CREATE TABLE pause AS SELECT 60 AS seconds",
        "CREATE VIEW slow AS SELECT * FROM events "
        "WHERE id < 4000 OR pg_sleep((SELECT seconds FROM pause) + 0 * id)::text = ''",
    )
    project.configure(logs={**TABLE, "table": "slow", "cursor": "id"})
    terminate_query = (
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    )
    threading.Thread(
        target=wait_until, args=[lambda: postgres.query(terminate_query).height]
    ).start()
    with pytest.raises(DatabaseError, match="connection to the database in SHOP_DB was lost"):
        project.ingest()
    postgres.execute("UPDATE pause SET seconds = 0")
    assert project.ingest().kept == 5000


@pytest.mark.parametrize(
    ("change_url", "expected_message"),
    [
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}x"), "refuses this login"),
        (lambda url: re.sub(r":\d+/", f":{find_free_port()}/", url), "does not answer"),
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}%zz"), "percent-encoded"),
        (lambda url: url.replace("postgresql", "oracle"), "No ADBC driver"),
        (lambda url: url, 'relation "events" does not exist'),
        (lambda url: "", "Set the environment variable SHOP_DB"),
    ],
)
def test_invalid_url_error_reports_the_cause_without_the_password(
    postgres, project, monkeypatch, change_url, expected_message
):
    monkeypatch.setenv("SHOP_DB", change_url(postgres.url))
    with pytest.raises((ConfigError, DatabaseError), match=expected_message) as raised:
        project.configure(logs=TABLE).ingest()
    assert PASSWORD not in str(raised.value)
    assert raised.value.__suppress_context__ or not raised.value.__context__


def test_missing_driver_error_includes_the_installation_hint(project, monkeypatch):
    monkeypatch.setenv("SHOP_DB", "postgresql://127.0.0.1:1/shop")
    monkeypatch.setitem(sys.modules, "adbc_driver_postgresql.dbapi", None)
    with pytest.raises(ConfigError, match=r"adbc-driver-postgresql.*nightrec\[postgres\]"):
        project.configure(logs=TABLE).ingest()


@pytest.fixture
def delta_root(location):
    """Return the root of a Delta table with 100 inserted rows and 1 deleted row."""
    root = f"{location}-lake/events"
    rows = create_hourly_rows(range(100)).to_arrow()
    write_deltalake(root, rows, partition_by="user", storage_options=DELTA_OPTIONS)
    DeltaTable(root, storage_options=DELTA_OPTIONS).delete("item = 'i3'")
    return root


@pytest.mark.parametrize("path", ["events", "**/*.parquet"])
def test_partitioned_delta_table_yields_the_rows_of_its_current_version(project, delta_root, path):
    project.configure(logs={"path": delta_root.removesuffix("events") + path})

    assert project.ingest().kept == 99
    assert project.read_events()["user_id"].n_unique() == 7


def test_delta_table_with_a_cursor_is_read_incrementally(project, delta_root):
    assert project.configure(logs={"path": delta_root, "cursor": "id"}).ingest().kept == 99
    assert project.ingest().files == 0
    new_rows = create_hourly_rows(range(100, 110)).to_arrow()
    write_deltalake(delta_root, new_rows, mode="append", storage_options=DELTA_OPTIONS)

    accounting = project.ingest()

    assert accounting.kept == 10
    assert accounting.read == 35


def test_init_proposes_the_columns_of_a_delta_table(project, delta_root):
    assert propose_config(delta_root, project.directory).logs["item"] == "item"
