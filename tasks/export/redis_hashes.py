"""Export to Redis: one hash of JSON lists per table, written to a staging key and then renamed."""

import contextlib
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

from nightrec.schemas.errors import ConfigError, DatabaseError
from nightrec.schemas.sources import ExportConfig
from nightrec.tasks.databases import import_driver, read_database_url
from nightrec.tasks.export.redis_fields import encode_table, get_hash_name
from nightrec.tasks.export.redis_keys import DRAFTS, RELEASE, SIZES, TABLES, Keys
from nightrec.tasks.export.redis_memory import require_memory
from nightrec.tasks.export.tables import ExportTable

_SOCKET_TIMEOUT_SECONDS = 60


class RedisTarget:
    """An `ExportTarget` on the keys under one prefix of a Redis server."""

    def __init__(self, client: Any, prefix: str) -> None:
        self.client = client
        self.keys = Keys(client, prefix)
        self.lock_key = self.keys.format_key(DRAFTS)
        self.staging_prefix = ""

    def has_release(self, release: str, table_names: list[str]) -> bool:
        """Return whether Redis serves `release`, and each of `table_names` has its stored size."""
        hash_names = list(dict.fromkeys(map(get_hash_name, table_names)))
        if any(map(self.keys.is_foreign, hash_names)):
            return False
        if not all(map(self.keys.is_managed, (RELEASE, TABLES, SIZES))):
            return False
        commands = self.client.pipeline()
        commands.get(self.keys.format_key(RELEASE))
        commands.hmget(self.keys.format_key(SIZES), hash_names)
        for name in hash_names:
            commands.hlen(self.keys.format_key(name))
        served_release, expected_sizes, *sizes = commands.execute()
        return served_release == release and expected_sizes == list(map(str, sizes))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Acquire the write lock by preempting any earlier export, whose next write then fails.

        The call does not block, since the earlier export may have been killed.
        """
        self._require_available_key_names([DRAFTS])
        self.delete_stale_data()
        self.staging_prefix = self.keys.format_key(f"draft:{uuid.uuid4().hex[:8]}:")
        commands = self.client.pipeline()
        commands.unlink(self.lock_key)
        commands.sadd(self.lock_key, self.staging_prefix)
        commands.execute()
        try:
            yield
        finally:
            self.client.srem(self.lock_key, self.staging_prefix)

    def write_release(self, release: str, tables: list[ExportTable]) -> None:
        """Write `tables` to staging hashes, and rename them in one transaction. Requires `lock`."""
        sizes = dict.fromkeys((get_hash_name(table.name) for table in tables), 0)
        names = [*sizes, RELEASE, TABLES, SIZES]
        self._require_available_key_names(names)
        require_memory(
            self.client, (batch for table in tables for batch in encode_table(table, release))
        )
        staging_keys = [self.staging_prefix + name for name in sizes]
        try:
            for table in tables:
                sizes[get_hash_name(table.name)] += self._write_staging_hash(table, release)
            watched_keys = [self.lock_key, *staging_keys, *map(self.keys.format_key, names)]
            self.client.transaction(
                partial(self._queue_release_switch, release, sizes), *watched_keys
            )
        finally:
            self.client.unlink(*staging_keys)

    def delete_stale_data(self) -> None:
        """Delete the staging hashes of interrupted exports."""
        # Revoke the lock first, so that no running export writes a staging hash after the scan.
        if self.keys.is_managed(DRAFTS):
            self.client.unlink(self.lock_key)
        for name in self.keys.list_staging_names():
            self.client.unlink(self.keys.format_key(name))

    def _require_available_key_names(self, names: list[str]) -> None:
        foreign_keys = [self.keys.format_key(name) for name in names if self.keys.is_foreign(name)]
        if foreign_keys:
            raise ConfigError(
                f"Redis already has keys that nightrec did not create: {', '.join(foreign_keys)}.",
                hint="Rename them, or give the export another `prefix`.",
            )

    def _write_staging_hash(self, table: ExportTable, release: str) -> int:
        """Write `table` to its staging hash, and return the number of fields.

        The hash has no TTL, because a volatile-* eviction policy could then evict it.
        """
        field_count = 0
        hash_name = get_hash_name(table.name)
        for batch in encode_table(table, release):
            fields = dict(batch.iter_rows())
            self.client.transaction(partial(self._queue_fields, hash_name, fields), self.lock_key)
            field_count += batch.height
        return field_count

    def _queue_fields(self, hash_name: str, fields: dict[str, str], commands: Any) -> None:
        self._require_intact_staging_hashes(commands, {})
        commands.multi()
        commands.hset(self.staging_prefix + hash_name, mapping=fields)

    def _queue_release_switch(self, release: str, sizes: dict[str, int], commands: Any) -> None:
        self._require_intact_staging_hashes(commands, sizes)
        names = [*sizes, RELEASE, TABLES, SIZES]
        self._require_available_key_names(names)
        old_keys = map(self.keys.format_key, [*names, *self.keys.list_hash_names()])
        commands.multi()
        commands.unlink(*old_keys)
        for name, size in sizes.items():
            if size:
                commands.rename(self.staging_prefix + name, self.keys.format_key(name))
        commands.sadd(self.keys.format_key(TABLES), *sizes)
        commands.hset(self.keys.format_key(SIZES), mapping=sizes)
        commands.set(self.keys.format_key(RELEASE), release)

    def _require_intact_staging_hashes(self, commands: Any, sizes: dict[str, int]) -> None:
        has_lock = commands.sismember(self.lock_key, self.staging_prefix)
        if not has_lock or any(
            commands.hlen(self.staging_prefix + name) != size for name, size in sizes.items()
        ):
            raise DatabaseError(
                "Redis lost a part of the new release, to a later export or by eviction, and keeps "
                "the earlier one. It needs memory for two releases."
            )


@contextlib.contextmanager
def open_target(export: ExportConfig) -> Iterator[RedisTarget]:
    """Connect to the Redis server whose URL is in the variable `export.url_env`.

    Raises:
        ConfigError: If the URL is invalid or authentication fails.
        DatabaseError: If the server is unreachable or rejects a command.
    """
    redis = import_driver("redis", "redis")
    name = export.url_env
    url = read_database_url(name)
    try:
        client = redis.Redis.from_url(
            url,
            decode_responses=True,
            encoding_errors="replace",  # Other programs' keys and values can be binary.
            socket_timeout=_SOCKET_TIMEOUT_SECONDS,
        )
    except ValueError:
        raise ConfigError(f"Give {name} an address like redis://:PASSWORD@HOST:6379/0.") from None
    try:
        with client:
            yield RedisTarget(client, export.prefix)
    except redis.AuthenticationError:
        raise ConfigError(
            f"The Redis in {name} refuses this login.", hint="Check the password."
        ) from None
    except redis.ConnectionError, redis.TimeoutError:
        raise DatabaseError(
            f"The Redis in {name} does not answer.",
            hint="Check that it is up, and its host and port.",
        ) from None
    except redis.RedisError as error:  # Its message quotes the command, including user data.
        raise DatabaseError(
            f"The Redis in {name} refused a command ({type(error).__name__}). It must be a primary "
            "with memory for two releases, and no cluster, where this user may write and SCAN."
        ) from None
