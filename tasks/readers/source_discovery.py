"""Resolution of a config section to its sources: files, Delta tables or a database."""

from collections.abc import Iterable

from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.readers.databases import create_database_source
from nightrec.tasks.readers.delta import resolve_tables
from nightrec.tasks.readers.sources import Source, list_path


def list_sources(source_config: SourceConfig, ignore: Iterable[str] = ()) -> list[Source]:
    """List the sources of `source_config`, except files at or under a path in `ignore`.

    Raises:
        ConfigError: If the database URL is not set, or the path is in an unsupported table.
        DataError: If a local directory that could contain a match cannot be read.
        StoreError: If S3 fails or denies the listing.
    """
    if source_config.url_env:
        return [create_database_source(source_config)]
    return resolve_tables(source_config, list_path(source_config.path, filter(None, ignore)))
