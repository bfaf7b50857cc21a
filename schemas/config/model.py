"""`ModelConfig` and its sections: `[events]`, `[models]` and `[evaluation]`."""

from typing import Annotated, Any, Self

import pydantic
from pydantic import ConfigDict, Field, field_validator, model_validator

from nightrec.schemas.config.inputs import TimezoneName
from nightrec.schemas.lists import ListRules, ListsConfig, ShelfConfig, inherit_list_rules
from nightrec.schemas.section import Names, Section
from nightrec.schemas.sources import Location

MAX_NAMED_SECTIONS = 32  # The limit on shelves, and on exports.

SectionName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]{0,39}$")]


class EventsConfig(Section):
    """The `[events]` section: how event types and ratings become implicit feedback."""

    weights: dict[str, pydantic.NonNegativeFloat] = {}
    """The weight of each type, such as `{ view = 1, purchase = 5 }`. If set, other types get 0."""
    impressions: Names = ()
    """The types that are impressions. They train the exposure model, and are not liked or seen."""
    seen: Names | None = None
    """The types that exclude an item from that user's list. By default, every weighted type."""
    target: Names | None = None
    """The types that count as a hit for the rankers, the metrics and the gate, such as
    `["cart", "purchase"]`. All weighted types are still trained on, and by default are hits."""
    reversals: Names = ()
    """The types that end a holding, such as `["sell"]`. The item is then neither liked nor seen.
    With `logs.quantity`, a partial sale leaves the holding."""
    like_rating: float | None = None
    """A lower rating is a dislike: the item counts as seen, and its earlier views are ignored.
    By default it is inferred from the ratings, as the midpoint of their scale."""

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if self.target is None:
            return self
        if not self.target:
            raise ValueError("target is empty, so nothing is a hit: name a type, or remove the key")
        weighted_types = [name.lower() for name, weight in self.weights.items() if weight]
        for name in self.target:
            if name.lower() in map(str.lower, self.impressions):
                raise ValueError(f"target names `{name}`, which is also in impressions")
            if self.weights and name.lower() not in weighted_types:
                raise ValueError(
                    f"target names `{name}`, which has no positive weight: add it to weights, "
                    f"or choose from {', '.join(weighted_types)}"
                )
        return self

    @model_validator(mode="after")
    def _validate_reversals(self) -> Self:
        types_by_key = {
            "weights": [name for name, weight in self.weights.items() if weight],
            "impressions": self.impressions,
            "seen": self.seen or (),
            "target": self.target or (),
        }
        for name in self.reversals:
            for key, type_names in types_by_key.items():
                if name.lower() in map(str.lower, type_names):
                    raise ValueError(
                        f"reversals names `{name}`, which is also in {key}: remove it from either"
                    )
        return self

    @property
    def has_funnel(self) -> bool:
        """Whether positive event types are distinguished, by several weights or by `target`."""
        weighted_type_count = sum(weight > 0 for weight in self.weights.values())
        return weighted_type_count > 1 or self.get_target_types() is not None

    def get_target_types(self) -> list[str] | None:
        """Return the sorted lower-case `target`, or None if every positive event is a hit."""
        if self.target is None:
            return None
        target_types = {name.lower() for name in self.target}
        weighted_types = {name.lower() for name, weight in self.weights.items() if weight}
        return None if target_types == weighted_types else sorted(target_types)

    def get_used_types(self) -> list[str] | None:
        """Return the lower-case event types that the config uses, or None if all types are used."""
        if not self.weights:
            return None
        weighted_types = [name for name, weight in self.weights.items() if weight]
        used_types = (*weighted_types, *self.impressions, *self.reversals, *(self.seen or ()))
        return [name.lower() for name in used_types]


class MembersConfig(Section):
    """The `[models]` section. Any other key is a member's section, which that member validates."""

    model_config = ConfigDict(extra="allow")
    use: Names | None = None
    """The members to train. By default all are trained, and `trending` always is."""
    warm_start: bool = False
    """Whether the live release initializes the final dual GCN, and SLIM with `neighbours = 0`."""


class EvaluationConfig(Section):
    """The `[evaluation]` section: the windows and the rank cutoff of offline evaluation."""

    k: int = Field(10, ge=1, le=1000)
    """The rank cutoff of the metrics, as in NDCG@k."""
    window_days: float | None = Field(None, gt=0, le=3650)
    """The length of each evaluation window. By default it is derived from the log's time scale."""
    max_users: int = Field(4000, ge=10)
    """The maximum number of users evaluated in a window. Beyond it, users are sampled."""
    unbiased_sample: Location | None = None
    """Files of feedback on randomly exposed user-item pairs, with the log's columns."""


class ModelConfig(Section):
    """The modelling, evaluation and list settings, which are independent of the data sources."""

    seed: int = Field(0, ge=0, lt=1 << 32)
    """The random seed of every model and sample."""
    timezone: TimezoneName = "UTC"
    """The time zone of day boundaries and schedules."""
    events: EventsConfig = EventsConfig()
    """How event types and ratings are interpreted. Types are case-insensitive."""
    lists: ListsConfig = ListsConfig()
    """The main list's rules, which each shelf inherits."""
    shelves: dict[SectionName, ShelfConfig] = Field({}, max_length=MAX_NAMED_SECTIONS)
    """Up to 32 further lists, each of which inherits the rules of `[lists]`."""
    models: MembersConfig = MembersConfig()
    """Which members are trained. Each member's hyperparameters are listed under Members."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """How the models are evaluated offline."""

    @property
    def may_list_history(self) -> bool:
        """Whether the main list may contain an item with which its user had a positive event."""
        events = self.events
        if self.lists.repeats or events.seen is None:
            return self.lists.repeats
        positive_types = {name.lower() for name, weight in events.weights.items() if weight}
        # Without weights, every type in the log is positive.
        return not positive_types or not positive_types <= {name.lower() for name in events.seen}

    @field_validator("shelves", mode="before")
    @classmethod
    def _inherit_rules(cls, shelves: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(shelves, dict):
            return shelves
        lists = info.data.get("lists", ListsConfig())
        return {name: inherit_list_rules(shelf, lists) for name, shelf in shelves.items()}

    @property
    def all_lists(self) -> dict[str, ListRules]:
        """The rules of the main list and of each shelf, keyed by `lists` or `shelves.NAME`."""
        shelf_rules = {f"shelves.{name}": shelf for name, shelf in self.shelves.items()}
        return {"lists": self.lists, **shelf_rules}
