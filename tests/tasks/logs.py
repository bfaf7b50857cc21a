"""Sample logs for the tests of the readers."""

from datetime import UTC, datetime

HEADER = "user,item,time\n"
CLEAN_LOG = "user,item,time,rating\nann,007,2026-03-14 09:30:00,4.5\nbo,é,2026-03-02 17:05:00,3\n"


def create_utc_time(*parts):
    return datetime(*parts, tzinfo=UTC)
