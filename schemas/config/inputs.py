"""The sections that describe the inputs: `[logs]`, `[items]` and `[users]`."""

from datetime import date
from typing import Annotated, Any, Literal, Self, override
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from nightrec.schemas import columns
from nightrec.schemas.columns import TypeName
from nightrec.schemas.section import Fraction, Names, Section
from nightrec.schemas.sources import SourceConfig


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError("give a time zone's IANA name, such as Europe/London") from None
    return name


def _format_default_value(value: Any) -> Any:
    """Convert a TOML number, Boolean or date to the text that a table would contain."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | date) else value


DefaultValue = Annotated[str | tuple[str, ...], BeforeValidator(_format_default_value)]
TimezoneName = Annotated[str, AfterValidator(_validate_timezone)]


class LogColumns(Section):
    """The column names of an interaction log, in files or in a data frame."""

    user: str
    """The column of user ids."""
    item: str
    """The column of item ids."""
    time: str | None = None
    """The column of timestamps. Without it, evaluation uses a random split and reports that."""
    time_of_day: str | None = None
    """The column of clock times, if `time` contains only dates."""
    rating: str | None = None
    """The column of explicit ratings."""
    event: str | None = None
    """The column of event types, such as view or purchase."""
    weight: str | None = None
    """The column of non-negative event weights."""
    event_id: str | None = None
    """The column of event ids. Rows with the same event id, user and item are deduplicated."""
    order: str | None = None
    """The column of order or basket ids. Without it, each user's day is one basket."""
    session: str | None = None
    """The column of session ids. Without it, a gap of over 30 minutes ends a user's session."""
    quantity: str | None = None
    """The column of quantities. A negative quantity is a return."""
    value: str | None = None
    """The column of each event's monetary value. Test metrics are then also given by value."""
    shown: str | None = None
    """The column that lists each event's impressions: the items that were shown with it."""
    context: Names = ()
    """Context columns, such as country or device. Each user's latest value is a ranker feature."""
    types: dict[str, TypeName] = {}
    """The types of context columns that rules read, and of columns that `where` reads."""
    anonymous: Names = ()
    """User ids to treat as anonymous, such as the id that all guests share."""
    join_spellings: bool = False
    """Whether `17` and `17.0`, or a UUID in upper and in lower case, are the same id."""

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        if self.user == self.item:
            raise ValueError("user and item must be different columns")
        if self.time_of_day and not self.time:
            raise ValueError("time_of_day needs `time`, the column of dates")
        return self

    def get_source_columns(self) -> list[str]:
        """Return the names of all source columns that this mapping reads."""
        source_columns = list(self.get_column_mapping().values())
        if self.time_of_day:
            source_columns.append(self.time_of_day)
        return source_columns

    def get_column_mapping(self) -> dict[str, str]:
        """Map each stored event column that is configured to the name of its source column."""
        mapping = {column: getattr(self, key) for column, key in columns.CONFIG_KEYS.items()}
        mapping |= {columns.CONTEXT_PREFIX + name: name for name in sorted(self.context)}
        return {column: source_name for column, source_name in mapping.items() if source_name}


class LogsConfig(SourceConfig, LogColumns):
    """The `[logs]` section: the interaction log's location, columns and parser options."""

    look_back_hours: float = Field(24.0, ge=0, le=100_000)
    """How many hours late a database row may be committed and still be read."""
    where: str | None = None
    """A SQL condition on the source columns. Rows that fail it are counted as filtered."""
    time_format: str | None = Field(None, pattern="%")
    """The strftime format of timestamps, such as `"%d/%m/%Y %H:%M"`. Most formats are detected."""
    timezone: TimezoneName | None = None
    """The time zone of timestamps without an offset. It defaults to the top-level `timezone`."""
    max_bad_share: Fraction = 0.05
    """A run fails if a larger fraction of a day's or an ingest's rows is invalid."""


class TableColumns(Section):
    """The column names of a user or item table, in files or in a data frame."""

    id: str
    """The column of ids."""
    attributes: Names | None = None
    """The ranker's feature columns. By default, up to 12 non-log columns with repeated values."""
    static: Names = ()
    """Attributes that do not depend on later events, such as a brand. A past window with no
    snapshot uses their current values, so the rankers learn from them on the first night."""
    list_separator: str = Field("|", min_length=1)
    """The separator that splits a value such as `Action|Comedy` into tags."""
    types: dict[str, TypeName] = {}
    """Column types, such as `{ added = "date" }`: `integer`, `number`, `date`, `boolean`, `text` or
    `tags`. The type of any other column is inferred once, and then stored."""
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    """The field order of dates such as 03/04/2026, if the table's values do not determine it."""

    def is_static(self, column_name: str) -> bool:
        """Return whether `static` lists `column_name`, in any spelling."""
        static_names = map(columns.normalize_column_name, self.static)
        return columns.normalize_column_name(column_name) in static_names


class ItemColumns(TableColumns):
    """The column names of an item table, including those with a special role."""

    title: str | None = None
    """The column of titles. Their words are ranker features, and rank cold-start items."""
    category: str | None = None
    """The column of categories, used by `max_per_category` and by SLIM's back-off."""
    available: str | None = None
    """A column of Booleans or stock counts. An item with a blank, or no row, is unavailable."""


class UserColumns(TableColumns):
    """The column names of a user table, and the default attributes of unknown users."""

    id: str = ""
    """The column of ids. It is required, unless the section has only `defaults`."""
    defaults: dict[str, DefaultValue] = {}
    """The attributes that the rules assume of an unknown user, such as `{ age = 18 }`."""

    @model_validator(mode="after")
    def _validate_id_column(self) -> Self:
        if not self.id and not self._has_only_defaults():
            raise ValueError("`id` is missing; add it")
        return self

    def _has_only_defaults(self) -> bool:
        return self.model_dump(exclude_defaults=True).keys() == {"defaults"}


class TableConfig(SourceConfig, TableColumns):
    """An attribute table's location and columns."""


class UsersConfig(UserColumns, TableConfig):
    """The `[users]` section: the user table's location and columns, and the default attributes."""

    @override
    def _requires_location(self) -> bool:
        return not self._has_only_defaults()


class ItemsConfig(TableConfig, ItemColumns):
    """The `[items]` section: the item table's location and columns."""
