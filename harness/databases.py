"""Real PostgreSQL, PgBouncer and Redis servers on loopback, with password authentication."""

import contextlib
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import polars as pl

from harness.services import UNPRIVILEGED, find_free_port, run_process, wait_until

PASSWORD = "hunter2"


@contextlib.contextmanager
def run_postgres_server(*settings):
    """Run PostgreSQL with `settings` such as "fsync=off", and yield its URL without a database."""
    port = find_free_port()
    with tempfile.TemporaryDirectory(prefix="nightrec-") as temp_directory:
        directory = Path(temp_directory)
        directory.chmod(0o777)
        (directory / "password").write_text(PASSWORD)
        login = ["-U", "shop", "-A", "scram-sha-256", "--pwfile", directory / "password"]
        initdb = ["initdb", "--no-sync", "-E", "UTF8", "--locale", "C", *login, directory / "data"]
        subprocess.run([*UNPRIVILEGED, *initdb], check=True, capture_output=True)
        server = ["postgres", "-D", directory / "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        server += [f"--{setting}" for setting in settings]
        with run_process([*UNPRIVILEGED, *server], port) as process:
            probe = ["pg_isready", "--quiet", "-h", "127.0.0.1", "-p", str(port)]
            wait_until(lambda: not subprocess.run(probe).returncode)
            try:
                yield f"postgresql://shop:{PASSWORD}@127.0.0.1:{port}"
            finally:
                os.kill(process.pid, signal.SIGINT)  # SIGTERM would wait for every client.


@contextlib.contextmanager
def run_pgbouncer(database_url, pool_size=2):
    """Yield the URL of `database_url` through a PgBouncer in transaction mode."""
    port = find_free_port()
    backend = urlsplit(database_url)
    with tempfile.TemporaryDirectory(prefix="nightrec-") as temp_directory:
        directory = Path(temp_directory)
        directory.chmod(0o755)
        (directory / "users.txt").write_text(f'"shop" "{PASSWORD}"\n')
        settings = [
            "[databases]",
            f"* = host=127.0.0.1 port={backend.port}",
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            f"listen_port = {port}",
            "unix_socket_dir =",
            "auth_type = scram-sha-256",
            f"auth_file = {directory / 'users.txt'}",
            "pool_mode = transaction",
            f"default_pool_size = {pool_size}",
            "server_round_robin = 1",  # Consecutive transactions then get different backends.
        ]
        (directory / "pgbouncer.ini").write_text("\n".join(settings))
        with run_process([*UNPRIVILEGED, "pgbouncer", directory / "pgbouncer.ini"], port):
            yield database_url.replace(f":{backend.port}/", f":{port}/")


@contextlib.contextmanager
def run_redis_server(*settings):
    port = find_free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--requirepass", PASSWORD, "--save", ""]
    with run_process(["redis-server", *options, *settings], port):
        yield f"redis://:{PASSWORD}@127.0.0.1:{port}/0"


class Database:
    """A minimal client of a PostgreSQL or SQLite database."""

    def __init__(self, url):
        self.url = url

    def connect(self, autocommit=True):
        from adbc_driver_postgresql import dbapi as postgres
        from adbc_driver_sqlite import dbapi as sqlite

        if self.url.startswith("sqlite"):
            return sqlite.connect(self.url.removeprefix("sqlite:///"), autocommit=autocommit)
        return postgres.connect(self.url, autocommit=autocommit)

    def execute(self, *statements):
        with self.connect() as connection, connection.cursor() as cursor:
            for statement in statements:
                cursor.adbc_statement.set_sql_query(statement)
                cursor.adbc_statement.execute_update()

    def query(self, query):
        with self.connect() as connection, connection.cursor() as cursor:
            return pl.DataFrame(cursor.execute(query).fetch_arrow_table())

    def load(self, table, rows):
        arrow = rows.to_arrow(compat_level=pl.CompatLevel.oldest())
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.adbc_ingest(table, arrow, "create_append")

    def create_sibling(self, encoding):
        """Create another database on the same PostgreSQL server, with the given encoding."""
        server_url, _, name = self.url.rpartition("/")
        sibling_name = f"{name}_{encoding.lower()}"
        self.execute(f"CREATE DATABASE {sibling_name} ENCODING '{encoding}' TEMPLATE template0")
        return Database(f"{server_url}/{sibling_name}")
