"""The in-memory state of a release, and the builders of its lists."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import date
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, Fold, UserBatch
from nightrec.recmodels.data.log_statistics import LogStatistics
from nightrec.recmodels.members import Member, Request
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.ranking.session_lists import SessionListGenerator, find_session_members
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.serving import query
from nightrec.recmodels.serving.list_builder import ListBuilder, SimilarItemsBuilder
from nightrec.recmodels.serving.stored_lists import ReplayListBuilder, StoredLists
from nightrec.recmodels.shelves.base import Shelf
from nightrec.recmodels.shelves.registry import SHELF_CLASSES
from nightrec.recmodels.training import Fits, get_fitted_members
from nightrec.recmodels.training.shelf_fits import ShelfFit
from nightrec.schemas import ModelConfig, columns, layout, lists
from nightrec.schemas.manifest import ModelRecord, SessionRecord

MAIN_LIST = ""  # The name of the main list, where lists and shelves share a namespace.


def get_user_keyed_lists(config: ModelConfig) -> list[str]:
    """Return the names of the user-keyed lists in `config`, which share scores and shards."""
    names = [MAIN_LIST]
    for name, settings in config.shelves.items():
        if not settings.by and SHELF_CLASSES[settings.kind].key == columns.USER:
            names.append(name)
    return names


def get_list_path(name: str) -> str:
    """Return the path, relative to a release, of the rows of the shelf `name` or `MAIN_LIST`."""
    return layout.RECOMMENDATIONS if name == MAIN_LIST else layout.get_shelf_path(name)


@dataclass(frozen=True)
class PrecomputedLists:
    """The published lists of a release whose model a migration could not restore.

    Attributes:
        model_name: The name of the model that generated the lists.
        generator: Replays the lists for known users. None if `Release.model` reproduces them.
    """

    model_name: str
    generator: PublishedModel | None


@dataclass(frozen=True, eq=False)
class Release:
    """The fitted models, data and rules from which all lists of a release are computed.

    Attributes:
        model: The model that ranks the main list.
        members: The fitted members, by name.
        fold: The users' histories, the catalogue and the trends at the cutoff.
        policy: The config, and the user and item attributes that its rules read.
        as_of: The cutoff date. Training uses only earlier events.
        shelves: The fitted shelves, by name.
        records: Each model's settings and its metrics on the test window, by name.
        session_record: The test results of the lists for a `history`, if there are any.
        precomputed_lists: Overrides `model` for known users. Set only in a migrated release.
        stored_lists: The published rows of the user-keyed lists by name, which take precedence
            over generated lists. Set only in a refiltered release.
    """

    model: PublishedModel
    members: Mapping[str, Member]
    fold: Fold
    policy: Policy = field(default_factory=Policy)
    as_of: date = date.min
    shelves: Mapping[str, Shelf] = field(default_factory=dict)
    records: Mapping[str, ModelRecord] = field(default_factory=dict)
    session_record: SessionRecord | None = None
    precomputed_lists: PrecomputedLists | None = None
    stored_lists: Mapping[str, StoredLists] = field(default_factory=dict)

    @classmethod
    def from_fits(
        cls,
        model: PublishedModel,
        fits: Fits,
        fold: Fold,
        statistics: LogStatistics,
        policy: Policy,
        as_of: date,
        shelves: Mapping[str, ShelfFit],
    ) -> Self:
        """Assemble a release from the final stage of training, omitting members that failed."""
        fitted_shelves = {name: fit.shelf for name, fit in shelves.items()}
        fold = replace(fold, statistics=statistics)
        return cls(model, get_fitted_members(fits), fold, policy, as_of, fitted_shelves)

    @classmethod
    def from_release(cls, release: Release) -> Self:
        """Create an instance of this class that shares the fields of `release`."""
        return cls(**{spec.name: getattr(release, spec.name) for spec in fields(Release)})

    @property
    def name(self) -> str:
        """The name of the published model, such as `stack`."""
        if self.precomputed_lists:
            return self.precomputed_lists.model_name
        return self.model.name

    @cached_property
    def rules(self) -> Rules:
        """The rules of the main list."""
        return self._build_rules(self.policy.setup.lists)

    def get_list_generator(self, users: UserBatch) -> PublishedModel | SessionListGenerator:
        """Return the session model if there is one and `users` have a `history`, else `model`."""
        session_members = find_session_members(self.members)
        if session_members and users.is_appended.any():
            return SessionListGenerator(session_members[-1], self.model)
        return self.model

    def get_main_builder(self, users: UserBatch) -> ListBuilder:
        """Return the builder of the main list for `users`."""
        request = Request(self.fold, self.rules, self.members)
        generator = self.get_list_generator(users)
        if generator is not self.model:
            return ListBuilder(generator, generator.name, columns.USER, request)
        precomputed = self.precomputed_lists
        if precomputed and precomputed.generator and (users.rows != UNKNOWN).all():
            return ListBuilder(precomputed.generator, self.name, columns.USER, request)
        builder = ListBuilder(self.model, self.model.name, columns.USER, request)
        return self._add_replay(MAIN_LIST, builder)

    def get_list_builder(self, name: str) -> ListBuilder:
        """Return the builder of the shelf `name`, or of `MAIN_LIST` for known users."""
        if name == MAIN_LIST:
            return self.get_main_builder(self.fold.users)
        return self.get_shelf_builder(name)

    def get_list_settings(self, name: str) -> lists.ListRules:
        """Return the config section of the shelf `name` or of `MAIN_LIST`."""
        config = self.policy.setup
        return config.lists if name == MAIN_LIST else config.shelves[name]

    def get_shelf_builder(self, name: str) -> ListBuilder:
        """Return the builder of the shelf `name`, which is created on first use."""
        if name not in self._shelf_builders:
            settings = self.policy.setup.shelves[name]
            builder = self.create_shelf_builder(self.shelves[name], settings)
            self._shelf_builders[name] = self._add_replay(name, builder)
        return self._shelf_builders[name]

    def create_shelf_builder(self, shelf: Shelf, settings: lists.ShelfConfig) -> ListBuilder:
        """Create a builder for `shelf` under the rules in `settings`."""
        generator = shelf.get_list_generator(self.model, self.fold)
        source = self.name if generator is self.model else shelf.kind
        request = Request(self.fold, self._build_rules(settings), self.members)
        return ListBuilder(generator, source, settings.by or shelf.key, request)

    @cached_property
    def similar_items_builder(self) -> ListBuilder:
        """The builder of the `lists.similar` most similar items of an item."""
        rules = replace(self.rules, length=self.policy.setup.lists.similar)
        return SimilarItemsBuilder.from_request(Request(self.fold, rules, self.members))

    def build_similar_items(self) -> pl.DataFrame:
        """Return the similar items of each item of the catalogue, for no given attributes."""
        queries = query.build_item_queries(self.fold, np.arange(self.fold.users.n_items))
        return self.similar_items_builder.build_table(queries)

    @cached_property
    def _shelf_builders(self) -> dict[str, ListBuilder]:
        return {}

    def _add_replay(self, name: str, builder: ListBuilder) -> ListBuilder:
        stored = self.stored_lists.get(name)
        return ReplayListBuilder.from_builder(builder, stored) if stored else builder

    def _build_rules(self, settings: lists.ListRules) -> Rules:
        return Rules.from_settings(self.fold, settings, self.policy, self.as_of.toordinal())
