"""Tests of exports to running PostgreSQL, PgBouncer and Redis servers, without Prefect."""

import json
import re
import shutil
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from redis import Redis

from harness import databases
from harness.projects import Project
from harness.services import find_free_port, wait_until
from nightrec.schemas.errors import ConfigError, DatabaseError, DataError
from nightrec.schemas.sources import ExportConfig
from nightrec.tasks.export import postgres as postgres_export
from nightrec.tasks.export.exports import export_live, is_serving
from nightrec.tasks.export.tables import ExportTable
from nightrec.tasks.release.health import check_health
from nightrec.tasks.store import pointer, releases

FIXTURE = Path(__file__).parents[2] / "fixtures/format-2/shop"
POSTGRES_EXPORT = {"kind": "postgres", "url_env": "SHOP_DB"}
REDIS_EXPORT = {"kind": "redis", "url_env": "SITE_REDIS"}
LEGACY_LIST_COLUMNS = (
    'user_id text COLLATE "C", item_id text COLLATE "C", rank integer, score real, '
    'source text COLLATE "C", because text[], reason text COLLATE "C"'
)
LEGACY_LIST = '[{"item_id":"i1","score":0.5,"reason":null}]'
requires_pgbouncer = pytest.mark.skipif(not shutil.which("pgbouncer"), reason="needs pgbouncer")


@pytest.fixture
def project(tmp_path):
    """Return a project whose store contains three releases, each with shelves."""
    shutil.copytree(FIXTURE / "store", tmp_path / "store")
    project = Project(tmp_path, **tomllib.loads((FIXTURE / "nightrec.toml").read_text()))
    return project.configure(logs={"path": None})


@pytest.fixture
def short_lock_timeouts(monkeypatch):
    monkeypatch.setattr(postgres_export, "LOCK_RETRY_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(postgres_export, "EXPORT_LOCK_TIMEOUT_SECONDS", 0.2)


@pytest.fixture
def pgbouncer(postgres, monkeypatch):
    with databases.run_pgbouncer(postgres.url) as url:
        monkeypatch.setenv("SHOP_DB", url)
        yield


def try_export(project, settings, force=False):
    """Run the export configured by `settings`, and return the error, or None on success."""
    project.configure(exports={"site": settings})
    (result,) = export_live(project.config, project.store, force)
    return result.error


def run_export(project, settings, force=False):
    assert try_export(project, settings, force) is None


def switch_release(project):
    other_releases = [
        release
        for release in releases.list_release_ids(project.store)
        if release != project.live_release
    ]
    pointer.roll_back_release(project.store, other_releases[0])


def inject_callback_before_each_table(monkeypatch, callback):
    iterate_batches = ExportTable.iterate_batches

    def iterate_batches_after_callback(table):
        callback(table.name)
        return iterate_batches(table)

    monkeypatch.setattr(ExportTable, "iterate_batches", iterate_batches_after_callback)


def list_tables(postgres, schema="nightrec"):
    query = f"SELECT tablename::text FROM pg_tables WHERE schemaname = '{schema}'"
    return set(postgres.query(query).to_series())


def count_generations(postgres):
    return len({name.split("_")[1] for name in list_tables(postgres)})


def assert_postgres_serves_live_release(project, postgres, schema="nightrec"):
    rows = postgres.query(f"SELECT * FROM {schema}.recommendations ORDER BY user_id, rank")
    expected_rows = project.read_table().with_columns(release_id=pl.lit(project.live_release))
    assert rows.equals(expected_rows.sort("user_id", "rank"))
    assert postgres.query(f"SELECT release FROM {schema}.release").item() == project.live_release


def assert_redis_serves_live_release(project, redis):
    lists = redis.hgetall("nightrec:recommendations")
    served = {user: [row["item_id"] for row in json.loads(text)] for user, text in lists.items()}
    assert served == dict(project.read_table().group_by("user_id").agg("item_id").rows())
    release_ids = {row["release_id"] for text in lists.values() for row in json.loads(text)}
    assert release_ids == {project.live_release}
    assert redis.get("nightrec:release") == project.live_release


def write_legacy_postgres_export(postgres, release):
    """Create the relations of version 0.2.0 after one completed and one killed export."""
    postgres.execute(
        f"CREATE TABLE _0a1b2c3d_recommendations ({LEGACY_LIST_COLUMNS})",
        f"CREATE TABLE _0a1b2c3d_shelf_retired ({LEGACY_LIST_COLUMNS})",
        f"CREATE TABLE _0a1b2c3d_release AS SELECT text '{release}' AS release, "
        f"date '{release[:10]}' AS as_of, now() AS exported",
        *(
            f"CREATE VIEW {name} AS SELECT * FROM _0a1b2c3d_{name}"
            for name in ("recommendations", "shelf_retired", "release")
        ),
        f"CREATE TABLE _ffee0011_recommendations ({LEGACY_LIST_COLUMNS})",
    )


def write_single_list(directory, user_id):
    write_lists(directory, pl.DataFrame({"user_id": [user_id], "reason": ["r"]}))


def write_lists(directory, rows):
    rows.write_parquet(directory / "lists.parquet")
    with postgres_export.open_target(ExportConfig(**POSTGRES_EXPORT)) as target, target.lock():
        target.write_release(
            "2026-01-01-ab", [ExportTable("recommendations", directory / "lists.parquet")]
        )


@pytest.mark.parametrize(
    "name", ["_20260101_orders", "_20260101_recommendations", "_deadbeef_fallback"]
)
def test_postgres_export_preserves_an_unmanaged_table_with_a_similar_name(project, postgres, name):
    postgres.execute(f"CREATE TABLE {name} AS SELECT 1 AS id")

    run_export(project, POSTGRES_EXPORT | {"prefix": "public"})

    assert postgres.query(f"SELECT id FROM {name}").item() == 1


@pytest.mark.parametrize(
    ("kind", "name"), [("VIEW", "recommendations"), ("VIEW", "release"), ("TABLE", "shelf_cheap")]
)
def test_postgres_export_rejects_a_conflicting_name(project, postgres, kind, name):
    postgres.execute(f"CREATE {kind} {name} AS SELECT 1 AS id")
    tables_before = list_tables(postgres, "public")

    error = try_export(project, POSTGRES_EXPORT | {"prefix": "public"})

    assert isinstance(error, ConfigError)
    assert f"did not create: {name}." in str(error)
    assert postgres.query(f"SELECT id FROM {name}").item() == 1
    assert list_tables(postgres, "public") == tables_before


def test_postgres_export_migrates_the_relations_of_0_2_0(project, postgres):
    write_legacy_postgres_export(postgres, project.live_release)
    postgres.execute("CREATE VIEW storefront AS SELECT * FROM recommendations, release")
    legacy_tables = list_tables(postgres, "public")

    run_export(project, POSTGRES_EXPORT | {"prefix": "public"})

    assert postgres.query("SELECT count(*) FROM storefront").item() == project.read_table().height
    assert list_tables(postgres, "public").isdisjoint(legacy_tables)


def test_postgres_migration_preserves_an_unmanaged_table_with_a_date_prefix(project, postgres):
    write_legacy_postgres_export(postgres, project.live_release)
    postgres.execute("CREATE TABLE _20260101_recommendations AS SELECT * FROM recommendations")

    run_export(project, POSTGRES_EXPORT | {"prefix": "public"})

    assert "_20260101_recommendations" in list_tables(postgres, "public")


def test_postgres_export_restores_a_dropped_view(project, postgres):
    run_export(project, POSTGRES_EXPORT)
    postgres.execute("DROP VIEW nightrec.shelf_cheap")
    assert not is_serving(project.store, ExportConfig(**POSTGRES_EXPORT), project.live_release)

    run_export(project, POSTGRES_EXPORT)

    assert not postgres.query("SELECT * FROM nightrec.shelf_cheap").is_empty()


def test_repeatable_read_reader_sees_a_complete_release_across_an_export(project, postgres):
    run_export(project, POSTGRES_EXPORT)
    switch_release(project)
    with postgres.connect(autocommit=False) as reader:
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        reader.execute("SELECT 1").fetchall()

        run_export(project, POSTGRES_EXPORT)

        query = (
            "SELECT release, count(*) FROM nightrec.release, nightrec.recommendations GROUP BY 1"
        )
        assert reader.execute(query).fetchall() == [
            (project.live_release, project.read_table().height)
        ]


def test_postgres_export_round_trips_special_values(postgres, tmp_path):
    texts = ["", "NULL", "\\.", 'a"b', "a,b\r\nc", "{x}", " \\N ", "\ufeff東", None]
    rows = pl.DataFrame(
        {
            "user_id": texts,
            "rank": pl.Series(range(9), dtype=pl.Int32),
            "score": pl.Series(
                [0.1, 1e-42, float("-inf"), float("nan"), *[None] * 5], dtype=pl.Float32
            ),
            "because": [texts, [], None, *([text] for text in texts[:6])],
            "reason": texts,
        }
    )

    write_lists(tmp_path, rows)

    stored_rows = postgres.query("SELECT * FROM nightrec.recommendations ORDER BY rank")
    assert stored_rows.drop("release_id").equals(rows)


@pytest.mark.parametrize(
    ("change_url", "error_class"),
    [
        (lambda url: url.replace(databases.PASSWORD, f"{databases.PASSWORD}x"), ConfigError),
        (lambda url: re.sub(r":\d+/", f":{find_free_port()}/", url), DatabaseError),
    ],
)
def test_postgres_export_distinguishes_authentication_and_connection_errors(
    project, postgres, monkeypatch, change_url, error_class
):
    monkeypatch.setenv("SHOP_DB", change_url(postgres.url))

    error = try_export(project, POSTGRES_EXPORT)

    assert isinstance(error, error_class)
    assert databases.PASSWORD not in str(error)


def test_postgres_export_reports_a_missing_privilege(project, postgres, monkeypatch):
    role = f"reader_{postgres.url[-8:]}"
    postgres.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{databases.PASSWORD}'")
    monkeypatch.setenv("SHOP_DB", postgres.url.replace("//shop:", f"//{role}:"))

    error = try_export(project, POSTGRES_EXPORT)

    assert isinstance(error, ConfigError)
    assert "says: permission denied for database" in str(error)


def test_postgres_export_does_not_rewrite_the_current_release(project, postgres):
    run_export(project, POSTGRES_EXPORT)
    tables_before = list_tables(postgres)

    run_export(project, POSTGRES_EXPORT)

    assert list_tables(postgres) == tables_before


@pytest.mark.usefixtures("short_lock_timeouts")
def test_pg_dump_lock_defers_only_the_deletion_of_old_tables(project, postgres):
    run_export(project, POSTGRES_EXPORT)
    switch_release(project)
    # pg_dump holds its locks while it is blocked on the unread pipe.
    with subprocess.Popen(["pg_dump", postgres.url], stdout=subprocess.PIPE) as dump:
        assert any(line.startswith(b"COPY") for line in dump.stdout)

        error = try_export(project, POSTGRES_EXPORT)

        assert_postgres_serves_live_release(project, postgres)
        dump.stdout.read()
    assert isinstance(error, DatabaseError)
    assert "tables of an earlier one remain" in str(error)
    assert count_generations(postgres) == 2
    query = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pg_dump'"
    wait_until(lambda: postgres.query(query).is_empty())
    run_export(project, POSTGRES_EXPORT)
    assert count_generations(postgres) == 1


def test_postgres_export_fails_if_an_unmanaged_view_depends_on_an_old_table(project, postgres):
    run_export(project, POSTGRES_EXPORT)
    old_table = min(list_tables(postgres))
    postgres.execute(f"CREATE VIEW storefront AS SELECT * FROM nightrec.{old_table}")
    old_tables = list_tables(postgres)

    error = try_export(project, POSTGRES_EXPORT, force=True)

    assert f"{old_table} of an earlier release cannot be dropped" in str(error)
    assert list_tables(postgres) & old_tables == {old_table}


@pytest.mark.usefixtures("short_lock_timeouts")
def test_postgres_export_rolls_back_when_blocked_by_a_reader(project, postgres):
    run_export(project, POSTGRES_EXPORT)
    with postgres.connect(autocommit=False) as reader:
        reader.execute("SELECT * FROM nightrec.release").fetchall()

        error = try_export(project, POSTGRES_EXPORT, force=True)

    assert "An open transaction has been reading" in str(error)
    assert count_generations(postgres) == 1


@pytest.mark.usefixtures("short_lock_timeouts")
def test_postgres_export_times_out_on_another_exports_lock(project, postgres):
    with postgres_export.open_target(ExportConfig(**POSTGRES_EXPORT)) as other, other.lock():
        error = try_export(project, POSTGRES_EXPORT)

    assert isinstance(error, DatabaseError)
    assert "Another export" in str(error)


@requires_pgbouncer
def test_export_through_pgbouncer_releases_the_advisory_lock(project, postgres, pgbouncer):
    run_export(project, POSTGRES_EXPORT)

    query = "SELECT 1 FROM pg_locks l JOIN pg_database d ON d.oid = l.database "
    query += "WHERE locktype = 'advisory' AND datname = current_database()"
    assert postgres.query(query).is_empty()


@requires_pgbouncer
def test_concurrent_exports_through_pgbouncer_all_succeed(project, postgres, pgbouncer):
    config = project.configure(exports={"site": POSTGRES_EXPORT}).config
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(export_live, config, project.store, True) for _ in range(3)]

    assert [future.result()[0].error for future in futures] == [None] * 3
    assert_postgres_serves_live_release(project, postgres)
    assert count_generations(postgres) == 1


@pytest.mark.parametrize(
    ("encoding", "user_id"), [("LATIN1", "José"), ("WIN1252", "€uro"), ("SQL_ASCII", "Zoë 東")]
)
def test_export_transcodes_ids_to_the_database_encoding(
    postgres, tmp_path, monkeypatch, encoding, user_id
):
    database = postgres.create_sibling(encoding)
    monkeypatch.setenv("SHOP_DB", database.url)

    write_single_list(tmp_path, user_id)

    stored = database.query("SELECT convert_to(user_id, 'UTF8') FROM nightrec.recommendations")
    assert stored.item().decode() == user_id


def test_export_rejects_text_outside_the_database_encoding(postgres, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_DB", postgres.create_sibling("LATIN1").url)

    with pytest.raises(DataError, match=r"22P05.*such as UTF8") as raised:
        write_single_list(tmp_path, "alice 東")

    assert "alice" not in str(raised.value)


@pytest.mark.parametrize(
    "command",
    [
        ("HSET", "nightrec:recommendations", "u1", '[{"item_id": "a", "score": 1, "reason": ""}]'),
        ("SET", "nightrec:fallback", b"\xff"),
        ("SET", "nightrec:release", "v2.1"),
        ("SADD", "nightrec:tables", "orders"),
        ("HSET", "nightrec:sizes", "XL", "3"),
        ("SADD", "nightrec:drafts", "post:1"),
    ],
)
def test_redis_export_rejects_a_conflicting_key(project, redis, command):
    redis.execute_command(*command)
    key = command[1]
    value_before = redis.dump(key)

    error = try_export(project, REDIS_EXPORT)

    assert isinstance(error, ConfigError)
    assert f"did not create: {key}." in str(error)
    assert {name: redis.dump(name) for name in redis.scan_iter()} == {key: value_before}


def test_redis_export_preserves_unmanaged_keys_under_its_prefix(project, redis):
    foreign_keys = ["nightrec:shelf_own", "nightrec:draft:0a1b2c3d:fallback", "nightrec:orders"]
    for key in foreign_keys:
        redis.hset(key, "a", "b")
    run_export(project, REDIS_EXPORT)
    redis.copy("nightrec:shelf_cheap", "nightrec:shelf_backup")

    run_export(project, REDIS_EXPORT, force=True)

    assert redis.exists(*foreign_keys, "nightrec:shelf_backup") == 4


@pytest.mark.parametrize("evicted_keys", [[], ["nightrec:tables", "nightrec:drafts"]])
def test_redis_export_migrates_the_keys_of_0_2_0(project, redis, evicted_keys):
    names = ["recommendations", "fallback", "similar_items", "shelf_retired"]
    staging_key = "nightrec:draft:0a1b2c3d:recommendations"
    for key in ("nightrec:recommendations", "nightrec:shelf_retired", staging_key):
        redis.hset(key, "erased", LEGACY_LIST)
    redis.sadd("nightrec:tables", *names)
    redis.sadd("nightrec:drafts", staging_key)
    redis.set("nightrec:release", project.live_release)
    for key in evicted_keys:
        redis.delete(key)

    run_export(project, REDIS_EXPORT)

    assert_redis_serves_live_release(project, redis)
    assert not redis.exists("nightrec:shelf_retired", staging_key)


@pytest.mark.parametrize("names", [["shelf_cheap"], ["fallback"], ["release", "tables", "sizes"]])
def test_redis_export_restores_missing_keys(project, redis, names):
    run_export(project, REDIS_EXPORT)
    keys_before = set(redis.keys())
    redis.delete(*(f"nightrec:{name}" for name in names))
    assert not is_serving(project.store, ExportConfig(**REDIS_EXPORT), project.live_release)

    run_export(project, REDIS_EXPORT)

    assert set(redis.keys()) == keys_before


def test_status_detects_an_evicted_hash(project, redis):
    run_export(project, REDIS_EXPORT)
    assert check_health(project.config, project.store).exports == {"site": True}
    redis.delete("nightrec:recommendations")

    assert check_health(project.config, project.store).exports == {"site": False}


def test_redis_export_rewrites_a_hash_with_a_missing_field(project, redis):
    run_export(project, REDIS_EXPORT)
    redis.hdel("nightrec:recommendations", "u001")

    run_export(project, REDIS_EXPORT)

    assert_redis_serves_live_release(project, redis)


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl", "noeviction"])
def test_redis_export_fails_without_memory_for_two_releases(project, redis, policy):
    run_export(project, REDIS_EXPORT)
    redis.set("session", "value", ex=1000)
    keys_before = set(redis.keys())
    redis.config_set("maxmemory-policy", policy)
    redis.config_set("maxmemory", redis.info()["used_memory"] + 300_000)

    error = try_export(project, REDIS_EXPORT, force=True)

    assert "no memory for two releases" in str(error)
    assert set(redis.keys()) == keys_before


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
def test_redis_export_succeeds_on_a_full_cache_with_sufficient_maxmemory(project, redis, policy):
    redis.config_set("maxmemory-policy", policy)
    redis.config_set("maxmemory", "40mb")
    for index in range(400):
        redis.set(f"page:{index}", "x" * 100_000, ex=10**7)
    assert redis.info()["evicted_keys"] > 0

    run_export(project, REDIS_EXPORT)

    assert_redis_serves_live_release(project, redis)


@pytest.mark.usefixtures("redis")
@pytest.mark.parametrize("command", ["CONFIG", "INFO"])
def test_redis_export_succeeds_with_a_disabled_command(project, monkeypatch, command):
    with databases.run_redis_server("--maxmemory", "100mb", "--rename-command", command, "") as url:
        monkeypatch.setenv("SITE_REDIS", url)

        run_export(project, REDIS_EXPORT)

        with Redis.from_url(url, decode_responses=True) as client:
            assert_redis_serves_live_release(project, client)


def test_redis_retains_the_old_release_when_a_staging_hash_is_evicted(project, redis, monkeypatch):
    run_export(project, REDIS_EXPORT)
    keys_before = set(redis.keys())
    old_release = project.live_release
    switch_release(project)

    def evict_staging_hashes(table_name):
        for key in redis.keys("nightrec:draft:*"):
            redis.delete(key)

    inject_callback_before_each_table(monkeypatch, evict_staging_hashes)

    assert isinstance(try_export(project, REDIS_EXPORT), DatabaseError)
    assert redis.get("nightrec:release") == old_release
    assert set(redis.keys()) == keys_before


def test_up_to_date_redis_export_deletes_orphaned_staging_hashes(project, redis, monkeypatch):
    run_export(project, REDIS_EXPORT)
    keys_before = set(redis.keys())

    def disconnect_exporter(table_name):
        if table_name == "fallback":
            redis.config_set("requirepass", "another")
            redis.client_kill_filter(_type="normal", skipme=True)

    with monkeypatch.context() as patch:
        inject_callback_before_each_table(patch, disconnect_exporter)
        assert try_export(project, REDIS_EXPORT, force=True)
    redis.config_set("requirepass", databases.PASSWORD)
    assert redis.keys("nightrec:draft:*")

    run_export(project, REDIS_EXPORT)

    assert set(redis.keys()) == keys_before


def test_superseded_redis_export_aborts_before_the_next_table(project, redis, monkeypatch):
    started_tables = []

    def run_later_export(table_name):
        started_tables.append(table_name)
        if len(started_tables) == 1:
            switch_release(project)
            run_export(project, REDIS_EXPORT)
            started_tables.append("later export done")

    inject_callback_before_each_table(monkeypatch, run_later_export)

    assert isinstance(try_export(project, REDIS_EXPORT), DatabaseError)
    assert started_tables[-1] == "later export done"
    assert_redis_serves_live_release(project, redis)
