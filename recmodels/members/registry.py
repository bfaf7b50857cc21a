"""The registry of member classes. Installed packages extend it through an entry point."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from nightrec.recmodels.members import Member
from nightrec.recmodels.members.attributes import AttributesMember
from nightrec.recmodels.members.content import ContentMember
from nightrec.recmodels.members.covisits import CovisitsMember
from nightrec.recmodels.members.demand import DemandMember
from nightrec.recmodels.members.dual_gcn import DualGCNMember
from nightrec.recmodels.members.event_types import EventTypesMember
from nightrec.recmodels.members.funnel import FunnelMember
from nightrec.recmodels.members.gcfm import GCFMMember
from nightrec.recmodels.members.history import HistoryMember
from nightrec.recmodels.members.impressions import ImpressionsMember
from nightrec.recmodels.members.item_graph import ItemGraphMember
from nightrec.recmodels.members.item_knn import ItemKnnMember
from nightrec.recmodels.members.item_users import ItemUsersMember
from nightrec.recmodels.members.past_holdings import PastHoldingsMember
from nightrec.recmodels.members.rating_stack import RatingStackMember
from nightrec.recmodels.members.repeats import RepeatsMember
from nightrec.recmodels.members.sequence import SequenceMember
from nightrec.recmodels.members.session import SessionModelMember
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.members.slim_trend import SlimTrendMember
from nightrec.recmodels.members.stack import StackMember
from nightrec.recmodels.members.timing import TimingMember
from nightrec.recmodels.members.trending import PopularityMember, TrendingMember
from nightrec.schemas import ConfigError

BUILT_IN: list[type[Member]] = [
    TrendingMember,
    PopularityMember,
    SlimMember,
    SlimTrendMember,
    RepeatsMember,
    SequenceMember,
    DemandMember,
    ItemGraphMember,
    DualGCNMember,
    RatingStackMember,
    HistoryMember,
    ItemKnnMember,
    FunnelMember,
    CovisitsMember,
    PastHoldingsMember,
    TimingMember,
    ItemUsersMember,
    ImpressionsMember,
    EventTypesMember,
    AttributesMember,
    ContentMember,
    SessionModelMember,
    GCFMMember,
    StackMember,
]
ENTRY_POINT_GROUP = "nightrec.members"
_PLUGIN_HINT = "Fix or uninstall the package that provides it."

type MemberClasses = Mapping[str, type[Member]]


@cache
def load_member_classes() -> dict[str, type[Member]]:
    """Return the built-in and installed member classes by name, in training order.

    Raises:
        ConfigError: If a plugin cannot be loaded, or its `needs` cannot be satisfied.
    """
    classes = {member_class.name: member_class for member_class in BUILT_IN}
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        member_class = _load_plugin(entry_point, classes)
        classes[member_class.name] = member_class
    return sort_for_training(classes)


def sort_for_training(classes: MemberClasses) -> dict[str, type[Member]]:
    """Sort `classes` topologically by their `needs`, with the rankers last.

    The input order is otherwise preserved, since it determines the order of the rankers' features
    and so affects the lists. `TopologicalSorter.static_order` would not preserve it.

    Raises:
        ConfigError: If a dependency is not in `classes`, or `needs` form a cycle.
    """
    _validate_dependencies(classes)
    names = sorted(classes, key=lambda name: classes[name].role == "ranker")
    return {name: classes[name] for name in _walk_dependencies(names, classes)}


def add_dependencies(names: Iterable[str]) -> set[str]:
    """Return `names` together with the names of their transitive dependencies."""
    return set(_walk_dependencies(names, load_member_classes()))


def find_dependents(name: str, names: Iterable[str]) -> list[str]:
    """Return the members in `names` that equal `name` or depend on it transitively."""
    return [other for other in names if name in add_dependencies([other])]


def restore_member(saved: dict[str, Any]) -> Member:
    """Rebuild a member from the decoded result of its `save`.

    Raises:
        ConfigError: If its class is not installed, or cannot load that version.
    """
    member_class = load_member_classes().get(saved["kind"])
    if member_class is None:
        raise ConfigError(
            f"The model has a member of kind `{saved['kind']}`, which is not installed here.",
            hint="Install the package that provides it.",
        )
    return member_class.load(saved["fields"], saved["version"])


def _load_plugin(entry_point: EntryPoint, registered: MemberClasses) -> type[Member]:
    try:
        member_class = entry_point.load()
        if not issubclass(member_class, Member):
            raise TypeError("it is not a subclass of Member")
        if not re.fullmatch(r"[a-z][a-z0-9_]*", member_class.name):
            raise ValueError(f"its name `{member_class.name}` is not a lower-case identifier")
        if registered.get(member_class.name, member_class) is not member_class:
            raise ValueError(f"its name `{member_class.name}` is already registered")
    except Exception as error:
        raise ConfigError(
            f"The member at {entry_point.value} cannot be loaded: {error}.", hint=_PLUGIN_HINT
        ) from error
    return member_class


def _validate_dependencies(classes: MemberClasses) -> None:
    sorter: TopologicalSorter[str] = TopologicalSorter()
    for name, member_class in classes.items():
        for dependency in member_class.needs:
            if dependency not in classes:
                raise ConfigError(
                    f"The member `{name}` needs `{dependency}`, which is not installed.",
                    hint=f"Install `{dependency}`, or uninstall the package with `{name}`.",
                )
            sorter.add(name, dependency)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise ConfigError(
            f"The member `{cycle[0]}` has a dependency cycle in `needs`: {' -> '.join(cycle)}.",
            hint=_PLUGIN_HINT,
        ) from None


def _walk_dependencies(names: Iterable[str], classes: MemberClasses) -> Iterator[str]:
    """Yield each of `names` after its dependencies, depth first, possibly with duplicates."""
    for name in names:
        yield from _walk_dependencies(classes[name].needs, classes)
        yield name
