"""`Recommender`, the public API for training, loading and querying a release."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, UserBatch, lookup_indices, to_id_series
from nightrec.recmodels.evaluation.heuristics import count_heuristic_effects
from nightrec.recmodels.kernels import NO_ITEM
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import FALLBACK_MEMBER, ListGenerator
from nightrec.recmodels.rules.fill import FilledLists
from nightrec.recmodels.serving import query
from nightrec.recmodels.serving.explanation import Explanation, explain_item
from nightrec.recmodels.serving.list_builder import RESERVE_SOURCE, ListBuilder
from nightrec.recmodels.serving.loading import load_release
from nightrec.recmodels.serving.query import MAX_LIST_LENGTH, OptionalAttributes, OptionalIds
from nightrec.recmodels.serving.release import Release
from nightrec.recmodels.shelves.audience import AudienceShelf
from nightrec.recmodels.shelves.base import Shelf
from nightrec.recmodels.shelves.popular import PopularShelf
from nightrec.recmodels.shelves.together import BoughtTogetherShelf
from nightrec.schemas import ConfigError, columns, lists
from nightrec.schemas.config_file import suggest_name
from nightrec.schemas.heuristics import HeuristicCounts
lazy from nightrec.recmodels.serving.frames import evaluate_frame, fit_frame, get_test_metrics
lazy from nightrec.recmodels.serving.model_writer import save_model

# Lazy for start-up time: most processes use only one of training, loading and saving.

UNRANKED_SOURCE = "unranked"  # The `source` of an item that `rank` could not rank.


class Recommender(Release):
    """A trained recommender, which serves queries with the code that generates published lists.

    Construct with `fit` or `load`. Every list is a polars frame, equal to the published rows
    if those exist. Its first column identifies the list, its second is the listed id, and
    the others are:

    | Column | Type | Meaning |
    |---|---|---|
    | `rank` | Int32 | The position in the list, counted from 1 |
    | `score` | Float32 | The score, which is comparable only within one list and source |
    | `source` | String | The model or shelf kind that ranked the row, or the padding source |
    | `because` | List(String) | The ids of the history items that explain the score |
    | `reason` | String | A statement that the log supports, or null |
    | `title` | String | The item's title, or null |

    Ids are text. A number or a `uuid.UUID` is converted to its canonical text. Every method that
    looks up such an id raises `ConfigError` if the release has it only in another format, such as
    `007` for 7.

    Attributes:
        name: The name of the published model, such as `stack`.
        as_of: The cutoff date. Training uses only earlier events.
    """

    @staticmethod
    def fit(
        frame: Any, *, user: str, item: str, time: str | None = None, **options: Any
    ) -> Recommender:
        """Train, select and test the models on a frame of events, with no server or store.

        Args:
            frame: A polars or pandas frame with one row for each event. Rows with no user are
                omitted.
            user: The name of the column of user ids.
            item: The name of the column of item ids.
            time: The name of the column of event times. If None, the splits are random.
            **options: Any of the following.

                - `rating`, `event`, `weight`, `order`, `session`, `quantity`, `value`, `context`:
                  Further columns of `frame`, as in the config's `[logs]`.
                - `as_of`: A date. Only earlier events are used. By default, all are.
                - `items`, `users`: Attribute tables, with their ids in the columns that `item`
                  and `user` name.
                - `title`, `category`, `available`: Columns of `items`.
                - `types`: The types of columns of `items`, `users` and `context`, such as
                  `{"zip": "text"}`. By default a dtype decides, and a string's type is inferred.
                - `static`: The columns of `items` and `users` that do not depend on later events,
                  such as `["brand", "country"]`. The rankers learn only from these, and from
                  `title`, `category` and `context`.
                - `defaults`: The attributes that the rules assume of an unknown user, as in the
                  config's `[users]`.
                - `lists`, `shelves`, `models`, `events`, `evaluation`, `seed`, `timezone`: The
                  config's sections, as dicts, and its keys. The default shelves are `again` and
                  `together`.
                - `compute`: The threads and device, such as `Compute(threads=4, device="cuda")`.

        Returns:
            The recommender, fitted on all events before `as_of`.

        Raises:
            ConfigError: If an option is unknown or invalid, or a named column is missing.
            DataError: If a row is invalid, or no usable event is before `as_of`.
        """
        return Recommender.from_release(
            fit_frame(frame, user=user, item=item, time=time, **options)
        )

    @staticmethod
    def load(folder: str | Path) -> Recommender:
        """Load a recommender, after verifying the checksum of each file.

        Args:
            folder: The local directory of a saved model, of a release, or of a store. A store
                resolves to its live release. Every earlier release format can be read.

        Raises:
            ConfigError: If `folder` has no model, a newer version of nightrec wrote it, or one of
                its members is not installed.
            DataError: If a file is missing or does not match its checksum.
        """
        return Recommender.from_release(load_release(Path(folder).expanduser()))

    @property
    def heuristics(self) -> HeuristicCounts | None:
        """The rating threshold, and the users, events and items that each heuristic affected.

        None for a release of format 1 or 2.
        """
        return count_heuristic_effects(self.fold, self.policy.setup.lists)

    def save(self, folder: str | Path) -> None:
        """Write the model files and their checksums, for `load`. No file is a pickle.

        Args:
            folder: A new or empty directory, or a directory whose saved model is replaced.

        Raises:
            ConfigError: If `folder` contains other files and no saved model, or the recommender was
                loaded from a release of format 1.
        """
        save_model(self, Path(folder).expanduser())

    def evaluate(self, later: Any = None, k: int | None = None) -> pl.DataFrame:
        """Return ranking metrics on the test window, or on later events.

        Args:
            later: A frame of events with the columns of the training frame. Its events before
                `as_of` are omitted. With None, the metrics recorded in training are returned.
            k: The rank cutoff of the metrics on `later`. The default is `evaluation.k`.

        Returns:
            Without `later`, one row for each model by descending NDCG, with the columns `model`,
            `published`, `ndcg`, `ndcg_low` and `ndcg_high` (its 95% interval), `recall`,
            `hit_rate` and `coverage`. With `later`, one row of metrics for the published model
            and then one for each simple baseline. `ndcg_lead` is the published model's NDCG
            minus that row's, with a paired 95% interval from `ndcg_lead_low`. All lists obey the
            rules of `lists`. Where seen items may be listed, `ndcg_new` and `ndcg_seen` give the
            NDCG on the items outside and inside each user's history. With a `value` column,
            `value_recall` and `value_ndcg` weight each item by its monetary value.

        Raises:
            ConfigError: If `later` lacks a column of the training frame.
            DataError: If training had no test window, or `later` has an invalid row or no event
                from `as_of` onward.
        """
        if later is None:
            return get_test_metrics(self)
        return evaluate_frame(self, later, k)

    def recommend(
        self,
        user: Any = None,
        k: int | None = None,
        *,
        history: OptionalIds = None,
        allow: OptionalIds = None,
        deny: OptionalIds = None,
        attributes: OptionalAttributes = None,
    ) -> pl.DataFrame:
        """Return the main list for a user or an anonymous user, optionally during a visit.

        Args:
            user: A user id, or None if anonymous. With no `history`, an unknown or anonymous user
                receives the fallback list.
            k: The list length, from 1 to 10,000. The default is `lists.length`.
            history: The item ids of the current visit, oldest first. Unknown ids are ignored. With
                `user` they are a basket, whose items are never listed. If the release has a
                session model, it ranks the list, and a known user's main list breaks ties.
            allow: The only items that may be listed. The release's rules still apply.
            deny: Items that may be neither listed nor cited, in addition to the rules' exclusions.
            attributes: The user's attributes for the rules, such as `{"Country": "France"}` for
                a rule that reads `user.Country`. They override a known user's stored values. A
                value of None counts as not given.

        Returns:
            Up to `k` rows, best first, with the columns `user_id`, `item_id`, `rank`, `score`,
            `source`, `because`, `reason` and `title`.

        Raises:
            ConfigError: If `k` is out of range, or no rule reads one of `attributes`.
        """
        users = query.build_user_query(self.fold, self.policy, user, history, attributes)
        return self._build_main_table(users, k, allow, deny)

    def recommend_many(
        self,
        users: Iterable[Any],
        k: int | None = None,
        *,
        allow: OptionalIds = None,
        deny: OptionalIds = None,
        attributes: OptionalAttributes = None,
    ) -> pl.DataFrame:
        """Return the main list of each of `users`, computed in batches.

        Args:
            users: User ids. Duplicates are ignored, and an unknown id yields the fallback list.
            k: The list length, from 1 to 10,000. The default is `lists.length`.
            allow: The only items that may be listed. The release's rules still apply.
            deny: Items that may be neither listed nor cited.
            attributes: Attributes for the rules, as in `recommend`, which apply to all of `users`.

        Returns:
            The rows of `recommend` for each user, in the order of `users`.

        Raises:
            ConfigError: If `k` is out of range, `users` is a frame, or no rule reads one of
                `attributes`.
        """
        all_users = self.fold.users
        user_ids = query.resolve_ids(all_users.ids, users)[0].unique(maintain_order=True)
        indices = lookup_indices(all_users.ids, user_ids)
        batches = (
            all_users.take(indices[indices != UNKNOWN]),
            all_users.create_unknown_users(user_ids.filter(indices == UNKNOWN)),
        )
        queries = [query.apply_attributes(batch, self.policy, attributes) for batch in batches]
        tables = [self._build_main_table(batch, k, allow, deny) for batch in queries if len(batch)]
        if not tables:
            return self.recommend(k=k).clear()
        if len(tables) == 1:
            return tables[0]
        return user_ids.to_frame(columns.USER).join(
            pl.concat(tables), columns.USER, nulls_equal=True, maintain_order="left_right"
        )

    def rank(
        self,
        user: Any,
        items: Iterable[Any],
        *,
        history: OptionalIds = None,
        attributes: OptionalAttributes = None,
    ) -> pl.DataFrame:
        """Rank `items` for `user`, including items that the user has seen.

        Args:
            user: A user id, or None for an anonymous user.
            items: Up to 10,000 distinct item ids.
            history: An anonymous user's history or a known user's basket, as in `recommend`.
            attributes: The user's attributes for the rules, as in `recommend`.

        Returns:
            One row for each distinct item, best first, with the columns `item_id`, `rank`, `score`
            and `source`. Items that are unknown or excluded by the rules come last, in the order
            of `items`, with the `source` `unranked`.

        Raises:
            ConfigError: If `items` has more than 10,000 distinct ids or is a frame, or no rule
                reads one of `attributes`.
        """
        item_ids, item_indices = query.resolve_ids(self.fold.catalogue.ids, items)
        users = query.build_user_query(self.fold, self.policy, user, history, attributes)
        indices_by_id = dict(zip(item_ids.to_list(), item_indices.tolist(), strict=True))
        item_count = len(indices_by_id)
        if item_count > MAX_LIST_LENGTH:
            raise ConfigError(
                f"rank takes up to {MAX_LIST_LENGTH:,} items, but `items` has {item_count:,}."
            )
        generator = self.get_list_generator(users)
        known_indices = item_indices[item_indices != UNKNOWN]
        ranking = self._rank_items(generator, users, known_indices, item_count)
        ranked_count = int((ranking.items != NO_ITEM).sum())
        ids_by_index = {index: item_id for item_id, index in indices_by_id.items()}
        ranked_ids = [ids_by_index[index] for index in ranking.items[0, :ranked_count].tolist()]
        ordered_ids = list(dict.fromkeys([*ranked_ids, *indices_by_id]))
        sources_by_origin = (FALLBACK_MEMBER, generator.name, RESERVE_SOURCE)
        sources = [sources_by_origin[origin] for origin in ranking.origins[0, :ranked_count]]
        sources += [UNRANKED_SOURCE] * (item_count - ranked_count)
        return pl.DataFrame(
            {
                columns.ITEM: pl.Series(ordered_ids, dtype=pl.String),
                columns.RANK: np.arange(1, item_count + 1, dtype=np.int32),
                columns.SCORE: ranking.scores[0, :item_count],
                columns.SOURCE: pl.Series(sources, dtype=pl.String),
            }
        )

    def similar(
        self,
        item: Any,
        k: int | None = None,
        *,
        allow: OptionalIds = None,
        deny: OptionalIds = None,
        attributes: OptionalAttributes = None,
    ) -> pl.DataFrame:
        """Return the items that are similar to `item` by users, description or category, if any.

        Args:
            item: An item id.
            k: The list length, from 1 to 10,000. The default is `lists.similar`.
            allow: The only items that may be listed. The release's rules still apply.
            deny: Items that may not be listed.
            attributes: The user's attributes for the rules, as in `recommend`.

        Returns:
            Up to `k` rows, best first, with the columns `item_id`, `similar_item_id`, `rank`,
            `score`, `source` and `title`, which is the similar item's.

        Raises:
            ConfigError: If `item` is unknown, `k` is out of range, or no rule reads one of
                `attributes`.
        """
        builder = self._restrict_builder(self.similar_items_builder, k, allow, deny)
        queries = query.build_item_queries(self.fold, query.resolve_item(self.fold, item))
        return builder.build_table(query.apply_attributes(queries, self.policy, attributes))

    def together(
        self,
        items: Any,
        k: int | None = None,
        *,
        allow: OptionalIds = None,
        deny: OptionalIds = None,
        attributes: OptionalAttributes = None,
    ) -> pl.DataFrame:
        """Return the items frequently bought with `items`, from the first `together` shelf.

        Args:
            items: An item id, or a basket of ids, in which unknown ids are ignored.
            k: The list length, from 1 to 10,000. The default is the shelf's `length`.
            allow: The only items that may be listed. The shelf's rules still apply.
            deny: Items that may be neither listed nor cited.
            attributes: The user's attributes for the rules, as in `recommend`.

        Returns:
            Up to `k` rows, best first, with the columns `with_item_id` (null for a basket of
            several items), `item_id`, `rank`, `score`, `source`, `because`, `reason` and `title`.

        Raises:
            ConfigError: If the release has no shelf of kind `together`, `items` is one unknown id,
                `k` is out of range, or no rule reads one of `attributes`.
        """
        name = self._find_shelf_name(BoughtTogetherShelf)
        if name is None:
            raise ConfigError(
                'The release has no shelf of kind "together".', hint="Add one under [shelves]."
            )
        return self.shelf(name, items, k, allow=allow, deny=deny, attributes=attributes)

    def audience(self, item: Any, k: int | None = None) -> pl.DataFrame:
        """Return the users with the highest predicted affinity for `item`.

        The rules are those of the first shelf of kind `audience`, or else those of `[lists]`.

        Args:
            item: An item id.
            k: The number of users, from 1 to 10,000. The default is the rules' `length`.

        Returns:
            Up to `k` rows, best first, with the columns `item_id`, `user_id`, `rank`, `score`,
            `source`, `because`, `reason` and `title`, which is the item's.

        Raises:
            ConfigError: If `item` is unknown or excluded by the rules, or `k` is out of range.
        """
        name = self._find_shelf_name(AudienceShelf)
        builder = self._default_audience_builder if name is None else self.get_shelf_builder(name)
        return self._build_audience_table(self._restrict_builder(builder, k), item)

    def shelf(
        self,
        name: str,
        key: Any,
        k: int | None = None,
        *,
        allow: OptionalIds = None,
        deny: OptionalIds = None,
        attributes: OptionalAttributes = None,
    ) -> pl.DataFrame:
        """Return the list for `key` from the shelf `name`.

        Args:
            name: The shelf's name under `[shelves]`.
            key: A user id for the kinds `for_you`, `again` and `recent`, an item id for `next` and
                `audience`, an item id or a basket of ids for `together`, or a value of the `by`
                column for `popular`.
                If `popular` groups users, a known user's id that is not also a group selects that
                user's group.
            k: The list length, from 1 to 10,000. The default is the shelf's `length`.
            allow: The only items that may be listed. The shelf's rules still apply.
            deny: Items that may be neither listed nor cited.
            attributes: The user's attributes for the rules, as in `recommend`.

        Returns:
            Up to `k` rows, best first, with the shelf's key column, the listed `item_id` (or
            `user_id` for an audience), `rank`, `score`, `source`, `because`, `reason` and `title`.

        Raises:
            ConfigError: If the release has no shelf `name`, `key` is an unknown item or a user with
                no group, a basket is passed to a shelf without basket support, `k` is out of range,
                or `attributes` is passed to an audience or has a name that no rule reads.
        """
        shelf = self._get_shelf(name)
        builder = self._restrict_builder(self.get_shelf_builder(name), k, allow, deny)
        is_basket = isinstance(key, Iterable) and not isinstance(key, str)
        if isinstance(shelf, AudienceShelf):
            if attributes:
                raise ConfigError(
                    f"The shelf {name} lists users under their own attributes.",
                    hint="Omit `attributes`.",
                )
            return self._build_audience_table(builder, key)
        if is_basket and not shelf.takes_basket:
            raise ConfigError(f"The shelf {name} takes one `{builder.key}`, and not a basket.")
        if shelf.key == columns.WITH_ITEM:
            resolve_items = query.resolve_known_items if is_basket else query.resolve_item
            queries = query.build_basket_query(self.fold, resolve_items(self.fold, key))
        elif isinstance(shelf, PopularShelf):
            group_ids, (group_index,) = query.resolve_ids(shelf.groups, [key])
            if group_index == UNKNOWN and shelf.names and self._has_user(group_ids[0]):
                return self._build_user_group_table(shelf, builder, group_ids, attributes)
            queries = shelf.build_query_rows(self.fold, group_ids)
        else:
            queries = query.build_user_query(self.fold, self.policy, key)
        return builder.build_table(query.apply_attributes(queries, self.policy, attributes))

    def explain(
        self,
        user: Any,
        item: Any,
        *,
        history: OptionalIds = None,
        attributes: OptionalAttributes = None,
    ) -> Explanation:
        """Explain why `item` is, or is not, on a user's main list.

        Args:
            user: A user id, or None for an anonymous user.
            item: An item id. An unknown item is not an error, and has the stage `catalogue`.
            history: An anonymous user's history or a known user's basket, as in `recommend`.
            attributes: The user's attributes for the rules, as in `recommend`.

        Returns:
            The item's rank or the stage that dropped it, and each member's values for the pair.

        Raises:
            ConfigError: If no rule reads one of `attributes`.
        """
        users = query.build_user_query(self.fold, self.policy, user, history, attributes)
        return explain_item(self, users, item)

    def labels(self, items: Iterable[str]) -> list[str]:
        """Return a display label for each of `items`.

        Args:
            items: Item ids.

        Returns:
            Each item's title, or its id if it is unknown or has no title.
        """
        catalogue = self.fold.catalogue
        item_ids = list(items)
        indices = lookup_indices(catalogue.ids, item_ids)
        return [
            item_id if index == UNKNOWN else catalogue.labels[index]
            for item_id, index in zip(item_ids, indices, strict=True)
        ]

    @cached_property
    def _default_audience_builder(self) -> ListBuilder:
        """The audience list builder that is used if the release has no `audience` shelf."""
        settings = lists.inherit_list_rules({"kind": AudienceShelf.kind}, self.policy.setup.lists)
        return self.create_shelf_builder(
            AudienceShelf(), lists.ShelfConfig.model_validate(settings)
        )

    def _get_shelf(self, name: str) -> Shelf:
        if name in self.shelves:
            return self.shelves[name]
        hint = "Add it under [shelves]."
        if self.shelves:
            hint = suggest_name(name, self.shelves).strip() or f"It has {', '.join(self.shelves)}."
        raise ConfigError(f"The release has no shelf `{name}`.", hint=hint)

    def _find_shelf_name(self, shelf_class: type[Shelf]) -> str | None:
        """Return the name of the first shelf that is an instance of `shelf_class`, or None."""
        for name, shelf in self.shelves.items():
            if isinstance(shelf, shelf_class):
                return name
        return None

    def _restrict_builder(
        self,
        builder: ListBuilder,
        k: int | None,
        allow: OptionalIds = None,
        deny: OptionalIds = None,
    ) -> ListBuilder:
        return builder.with_rules(query.restrict_rules(self.fold, builder.rules, k, allow, deny))

    def _build_main_table(
        self, users: UserBatch, k: int | None, allow: OptionalIds, deny: OptionalIds
    ) -> pl.DataFrame:
        builder = self._restrict_builder(self.get_main_builder(users), k, allow, deny)
        return builder.build_table(users)

    def _has_user(self, user_id: str | None) -> bool:
        """Return whether `user_id` has events, or a row in the user table."""
        vocabularies = (self.fold.users.ids, self.policy.users[columns.USER])
        return any(lookup_indices(ids, [user_id])[0] != UNKNOWN for ids in vocabularies)

    def _build_user_group_table(
        self,
        shelf: PopularShelf,
        builder: ListBuilder,
        user_id: pl.Series,
        attributes: OptionalAttributes,
    ) -> pl.DataFrame:
        """Return the list of the group of the one user in `user_id`, under that user's rules."""
        group_id = shelf.find_user_group(self.policy, user_id)
        if group_id.is_empty():
            raise ConfigError(
                f"The shelf is keyed by `{builder.key}`, and that user has no value with a list.",
                hint=f"Pass a value of `{builder.key}` instead of the user.",
            )
        # A group's list disregards the members who may see nothing, and the user could be one.
        user = query.build_user_query(self.fold, self.policy, user_id[0], attributes=attributes)
        is_allowed = builder.rules.build_mask(user).is_allowed(np.array(0), np.arange(user.n_items))
        builder = builder.with_rules(replace(builder.rules, allowed=is_allowed))
        queries = shelf.build_query_rows(self.fold, group_id)
        return builder.build_table(query.apply_attributes(queries, self.policy, attributes))

    def _build_audience_table(self, builder: ListBuilder, item: Any) -> pl.DataFrame:
        item_indices = query.resolve_item(self.fold, item)
        if not builder.rules.allowed[item_indices].all():
            raise ConfigError(
                f"The item {to_id_series([item])[0]!r} has no audience: it is denied, unavailable "
                "or excluded by `where`, or it has stopped selling.",
                hint="See lists.keep_stopped.",
            )
        item_ids = self.fold.catalogue.ids[item_indices]
        return builder.build_table(AudienceShelf().build_query_rows(self.fold, item_ids))

    def _rank_items(
        self, generator: ListGenerator, users: UserBatch, item_indices: np.ndarray, length: int
    ) -> FilledLists:
        """Rank all of `item_indices` that the rules allow for `users`, including seen items."""
        allowed = np.bincount(item_indices, minlength=users.n_items) > 0
        allowed &= self.rules.allowed
        rules = replace(
            self.rules, allowed=allowed, repeats=True, length=max(length, 1), is_exhaustive=True
        )
        request = Request(replace(self.fold, users=users), rules, self.members)
        return generator.generate_lists(request)


def load_recommender(directory: Path, user_ids: Collection[str] | None = None) -> Recommender:
    """Load a recommender from `directory`, optionally reading only the rows of `user_ids`.

    Args:
        directory: The directory of a saved model, a release or a local store.
        user_ids: The users that will be queried. Most other users are not read, and are then
            treated as unknown. None reads all users.
    """
    return Recommender.from_release(load_release(directory, user_ids))
