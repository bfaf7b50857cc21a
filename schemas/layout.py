"""The layout of a store. Every key is built or parsed here, and nowhere else.

The comment above each area's keys states its format version, its retention, the integrity check of
`verify`, and the method of user erasure.

Stored files use four checksum schemes, because their constraints differ:

- Event files have a SHA-256 in their own Parquet footer. Concurrent ingests rewrite these files, so
  the data and the checksum must change in one atomic write. A file of format 1 has no such footer,
  and the ledger has the SHA-256 of the whole file instead.
- Release files are immutable, so the manifest lists the SHA-256 of each whole file.
- An attribute snapshot's key has a truncated SHA-256 of its rows as CSV. The digest is
  independent of the Parquet encoding, so an unchanged table has an unchanged digest.
- A cache entry ends with a CRC-32, which is cheap and suffices for data that can be recomputed.
"""

import re
import uuid
from datetime import UTC, date, datetime

# The ledger: the ingested files, their settings, and the inventory of event files.
#   Format: LEDGER_VERSION, which also covers events, corrections, quarantine and attributes.
#   Retention: permanent.
#   Verification: parsing.
#   Erasure: none, as it has no user ids.
LEDGER_VERSION = 3
LEDGER = "ledger.json"

# Events, and the corrections that `ingest --replace` made to them: a Parquet file per UTC day.
#   Format: LEDGER_VERSION.
#   Retention: retention.events_days.
#   Verification: the footer checksum, and the ledger's inventory.
#   Erasure: each file that references the user is rewritten.
EVENTS = "events/date="
CORRECTIONS = "corrections/date="

# The new files of a revision of the events, and the archive of the files that it replaced.
#   Format: that of the original file.
#   Retention: a pending file until its revision is finished or abandoned. Archived events for
#       retention.events_days.
#   Verification: a pending file as an event file, once it is moved. None for the archive, which
#       no run reads.
#   Erasure: each event file that references the user is rewritten.
PENDING = "pending/"
ARCHIVE = "archive/"

# The file name, row number and reason of each invalid row: a Parquet file per source file.
#   Format: LEDGER_VERSION.
#   Retention: until a rebuild.
#   Verification: decoding.
#   Erasure: none, as it contains no row content.
QUARANTINE = "quarantine/"

# Snapshots of the item and user tables.
#   Format: LEDGER_VERSION.
#   Retention: until a newer snapshot is older than retention.events_days.
#   Verification: the digest in the key.
#   Erasure: each snapshot that references the user is replaced, under a key with the new digest.
ATTRIBUTES = "attributes/"

# The type of each column of those tables, and of each context column that a rule reads.
#   Format: COLUMN_TYPES_VERSION.
#   Retention: permanent.
#   Verification: parsing. If the document is lost, the types are inferred again.
#   Erasure: none, as it has no values.
COLUMN_TYPES_VERSION = 1
COLUMN_TYPES = "types.json"

# Releases, the idempotency keys that map the digest of a run's inputs to its release, and the
# counters that number each release's refilters. A refilter adds a release beside its source.
#   Format: RELEASE_VERSION.
#   Retention: schedule.keep_days and schedule.keep_releases. A key is deleted with its release,
#       and a counter with the last of the releases that it numbers.
#   Verification: the manifest's checksums.
#   Erasure: a revision without the user replaces the release.
RELEASE_VERSION = 3
RELEASES = "releases/"
IDEMPOTENCY_KEYS = "claims/"
REFILTER_COUNTERS = "refilters/"
# The date, a digest, the number of any refilter, and the number of any erasure's revision.
RELEASE_ID = r"\d{4}-\d\d-\d\d-[0-9a-f]+(?:-f\d+)?(?:-r\d+)?"
# Paths relative to a release's directory.
MANIFEST = "manifest.json"
SAVED_MODEL_MANIFEST = "saved.json"  # Replaces the manifest for a model that was saved from Python.
RECOMMENDATIONS = "recommendations.parquet"
FALLBACK = "fallback.parquet"
SIMILAR_ITEMS = "similar_items.parquet"
SEGMENTS = "segments.parquet"  # Present only if a rule reads a user attribute.
USERS_WITHOUT_LIST = "users_without_list.parquet"
REPORT = "report.html"
MODEL_INDEX = "model/index.json"
MODEL_ITEMS = "model/items.safetensors"
MODEL_USERS = "model/users.parquet"
MODEL_RULE_ATTRIBUTES = "model/user_facts.parquet"
FORMAT_1_MODEL = "model/recommender.safetensors"

# The pointer to the live release, and the append-only log of its changes.
#   Format: POINTER_VERSION.
#   Retention: permanent.
#   Verification: parsing. The log restores the pointer, and the pointer its newest log entry.
#   Erasure: the pointer moves to the revised release. Neither has user ids.
POINTER_VERSION = 1
POINTER = "current.json"
POINTER_LOG = "log/"

# The record of erasures and expiry, and the key under which erased ids are hashed.
#   Format: REMOVALS_VERSION.
#   Retention: permanent.
#   Verification: parsing, and the ledger's count of erasures.
#   Erasure: the user's keyed hash is added permanently.
REMOVALS_VERSION = 1
REMOVALS = "removals.json"
ERASURE_KEY = "erasure.key"

# Tuning studies: an Optuna journal and a result for each.
#   Format: TUNING_VERSION, for the result.
#   Retention: permanent.
#   Verification: parsing of the result.
#   Erasure: none, as they have no user ids.
TUNING_VERSION = 1
TUNING = "tuning/"

# The state of the data checks and of the exports, the run history, and the front page.
#   Format: the version beside each document.
#   Retention: permanent. The run history keeps only the newest runs.
#   Verification: parsing. None for the front page, which is regenerated.
#   Erasure: none, as they have no user ids.
ALARMS_VERSION = 2
ALARMS = "alarms.json"
EXPORT_STATE_VERSION = 1
EXPORT_STATE = "followers.json"
RUN_HISTORY_VERSION = 1
RUN_HISTORY = "nights.json"
FRONT_PAGE = "index.html"

# Leases.
#   Format: LEASES_VERSION.
#   Retention: each lease for as long as its holder renews it.
#   Verification: none. A corrupt table is reset.
#   Erasure: none, as it has no user ids.
LEASES_VERSION = 1
LEASES = "leases.json"
LEGACY_LEASES = "holds/"  # Written by version 0.2.0. Nothing reads them; retention deletes them.

# The cache of task results.
#   Format: none. An entry's key includes a digest of the code that wrote it.
#   Retention: for as long as nightly runs reuse an entry.
#   Verification: a CRC-32, whenever an entry is read.
#   Erasure: the whole area is deleted, since any entry can have user data.
CACHE = "work/"

# Internal files of the store backends. Retention deletes those that a killed process left.
LOCK = ".lock"
INCOMPLETE_WRITES = ".unfinished/"
PROBES = ".probes/"

_UNDATED = "none"  # The partition of events without a time.
_EVENTS_SUFFIX = "/events.parquet"
_TUNING_RESULT_SUFFIX = "/winner.json"
_ISO_DATE_LENGTH = len("2026-01-31")
# A digest can itself be `f` and digits, so a refilter's suffix is only recognized after a digest.
_REVISED_ID = re.compile(r"(?P<base>\d{4}-\d\d-\d\d-[0-9a-f]+)(?:-f(?P<refilter>\d+))?(?:-r\d+)?")


def get_events_key(day: date | None) -> str:
    """Return the key of the event partition for the UTC `day`, or for undated events if None."""
    return f"{EVENTS}{day or _UNDATED}{_EVENTS_SUFFIX}"


def get_corrections_key(day: date | None) -> str:
    """Return the key of the correction file for the UTC `day`."""
    return f"{CORRECTIONS}{day or _UNDATED}{_EVENTS_SUFFIX}"


def is_events_key(key: str) -> bool:
    """Return whether `key` is a current, archived or pending event or correction file."""
    return bool(re.fullmatch(rf"[\w/-]+/date=(\d{{4}}-\d\d-\d\d|{_UNDATED}){_EVENTS_SUFFIX}", key))


def parse_events_day(key: str) -> date | None:
    """Return the UTC day of the event or correction file `key`, or None for undated events."""
    partition = key.partition("=")[2].removesuffix(_EVENTS_SUFFIX)
    return None if partition == _UNDATED else date.fromisoformat(partition)


def get_quarantine_key(digest: str) -> str:
    """Return the key of the quarantine file for the source file with the content `digest`."""
    return f"{QUARANTINE}{digest}.parquet"


def create_revision_name() -> str:
    """Create a unique name for the pending and archived files of one revision of the events."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:4]}"


def get_archive_key(revision_name: str, key: str) -> str:
    """Return the key under which a revision archives the previous content of `key`."""
    return f"{ARCHIVE}{revision_name}/{key}"


def get_pending_key(revision_name: str, key: str = "") -> str:
    """Return the key under which a revision stages `key`, or by default the revision's prefix."""
    return f"{PENDING}{revision_name}/{key}"


def get_snapshot_prefix(table: str) -> str:
    """Return the prefix of the snapshots of `table`, which is `"items"` or `"users"`."""
    return f"{ATTRIBUTES}{table}/"


def get_snapshot_key(table: str, created_at: datetime, digest: str = "") -> str:
    """Return the key of a snapshot of `table`. Keys sort by `created_at`, which is in UTC."""
    return f"{get_snapshot_prefix(table)}{created_at:%Y%m%dT%H%M%S.%fZ}_{digest}.parquet"


def replace_snapshot_digest(snapshot_key: str, digest: str) -> str:
    """Return `snapshot_key` with the same table and time, and a new `digest`."""
    return f"{snapshot_key.rpartition('_')[0]}_{digest}.parquet"


def parse_snapshot_digest(key: str) -> str:
    """Return the content digest in the snapshot key `key`."""
    return key.rpartition("_")[2].removesuffix(".parquet")


def get_release_key(release_id: str, name: str = "") -> str:
    """Return the key of the file `name` of a release, or by default the release's prefix."""
    return f"{RELEASES}{release_id}/{name}"


def format_revision_id(release_id: str, revision: int) -> str:
    """Return `release_id` with the suffix for `revision`. Erasures create revisions."""
    return f"{get_original_id(release_id)}-r{revision}"


def get_original_id(release_id: str) -> str:
    """Return `release_id` without an erasure's suffix. A refilter's suffix is retained."""
    return release_id.partition("-r")[0]


def get_base_id(release_id: str) -> str:
    """Return the id of the trained release that `release_id` derives from, without any suffix."""
    match = _REVISED_ID.fullmatch(release_id)
    return match["base"] if match else release_id


def format_refilter_id(release_id: str, refilter_number: int) -> str:
    """Return the id of the refilter `refilter_number` of the base release of `release_id`."""
    return f"{get_base_id(release_id)}-f{refilter_number}"


def parse_refilter_number(release_id: str) -> int:
    """Return the refilter number in `release_id`, which is 0 if it was never refiltered."""
    match = _REVISED_ID.fullmatch(release_id)
    return int(match["refilter"] or 0) if match else 0


def parse_revision_number(release_id: str) -> int:
    """Return the erasure's revision number in `release_id`, or 0 if it has none."""
    return int(release_id.partition("-r")[2] or 0)


def parse_release_date(release_id: str) -> str:
    """Return the `as_of` date in `release_id`, as ISO 8601 text."""
    return release_id[:_ISO_DATE_LENGTH]


def parse_release_id(key: str) -> str | None:
    """Return the release id in `key`, or None if `key` is not the key of a release file."""
    match = re.match(get_release_key(f"({RELEASE_ID})"), key)
    return match[1] if match else None


def get_member_weights_path(kind: str) -> str:
    """Return the path, relative to a release, of the weights of the member named `kind`."""
    return f"model/members/{kind}.safetensors"


def get_segment_path(path: str) -> str:
    """Return the path of the per-segment version of the release file `path`."""
    return f"segments/{path}"


def get_shelf_path(name: str) -> str:
    """Return the path, relative to a release, of the published rows of the shelf `name`."""
    return f"shelves/{name}.parquet"


def get_shelf_weights_path(name: str) -> str:
    """Return the path, relative to a release, of the fitted state of the shelf `name`."""
    return f"model/shelves/{name}.safetensors"


def get_idempotency_key(inputs_digest: str) -> str:
    """Return the key that maps `inputs_digest` to the id of the release built from the inputs."""
    return f"{IDEMPOTENCY_KEYS}{inputs_digest}"


def get_refilter_counter_key(release_id: str) -> str:
    """Return the key of the highest refilter number reserved for the base of `release_id`."""
    return f"{REFILTER_COUNTERS}{get_base_id(release_id)}"


def get_pointer_log_key(change_id: str) -> str:
    """Return the key of the pointer log entry `change_id`."""
    return f"{POINTER_LOG}{change_id}.json"


def get_journal_key(study: str) -> str:
    """Return the key of the Optuna journal of `study`."""
    return f"{TUNING}{study}/journal.log"


def get_tuning_result_key(study: str) -> str:
    """Return the key of the tuning result of `study`."""
    return f"{TUNING}{study}{_TUNING_RESULT_SUFFIX}"


def is_tuning_result_key(key: str, max_date: date = date.max) -> bool:
    """Return whether `key` is the result of a study dated `max_date` or earlier."""
    study_date = key.removeprefix(TUNING)[:_ISO_DATE_LENGTH]  # A study's name starts with it.
    return key.endswith(_TUNING_RESULT_SUFFIX) and study_date <= str(max_date)


def get_cache_key(name: str) -> str:
    """Return the key of the cache entry `name`. A shard's key adds a dot and a suffix."""
    return f"{CACHE}{name}"
