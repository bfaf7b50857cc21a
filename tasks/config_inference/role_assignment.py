"""The roles that have been assigned to a sample's columns."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nightrec.tasks.config_inference.column_profile import ColumnProfile
from nightrec.tasks.config_inference.event_types import find_funnel_stages

ID_ROLES = ("user", "item")


@dataclass
class RoleAssignment:
    """A partial mapping from roles to columns.

    Attributes:
        columns: Every column, by name.
        roles: The column name of each assigned role.
        doubts: A warning message for each ambiguous role.
    """

    columns: dict[str, ColumnProfile]
    roles: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)

    @property
    def named(self) -> dict[str, str]:
        """The assigned roles whose column has a non-zero name score for that role."""
        return {
            role: name for role, name in self.roles.items() if self.columns[name].score_name(role)
        }

    @property
    def unassigned_columns(self) -> list[ColumnProfile]:
        """The non-empty columns that are not assigned to a role."""
        return [
            column
            for name, column in self.columns.items()
            if column.fill_rate and name not in self.roles.values()
        ]

    @property
    def id_columns(self) -> list[ColumnProfile]:
        """The columns assigned to the user and item roles, omitting unassigned roles."""
        return [self.columns[self.roles[role]] for role in ID_ROLES if role in self.roles]

    @property
    def has_funnel(self) -> bool:
        """Whether the values of the event type column form a conversion funnel."""
        event = self.get_column("event")
        return event is not None and bool(find_funnel_stages(event.non_null.unique().to_list()))

    def get_column(self, role: str) -> ColumnProfile | None:
        """Return the column assigned to `role`, or None if `role` is unassigned."""
        return self.columns[self.roles[role]] if role in self.roles else None

    def assign_by_name(self, role: str, predicate: Callable[[ColumnProfile], bool]) -> None:
        """Assign `role` to the unassigned column that passes `predicate`, by top name score."""
        candidates = [
            column
            for column in self.unassigned_columns
            if column.score_name(role) and predicate(column)
        ]
        if candidates:
            best = max(candidates, key=lambda column: column.score_name(role))
            self.roles.setdefault(role, best.name)

    def varies_by_event(self, column: ColumnProfile) -> bool:
        """Return whether `column` is an attribute of neither the user nor the item."""
        return not any(map(column.is_attribute_of, self.id_columns))
