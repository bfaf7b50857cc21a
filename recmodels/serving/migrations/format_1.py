"""Reading release format 1, whose model is one file with one tree of objects.

The candidate generators and rating model are converted to current members. The rankers cannot be
converted, so known users are served their published rows, and the best generator serves other
queries.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn, override

import numpy as np
import polars as pl

from nightrec.recmodels.data import Catalogue, Fold, codec, lookup_indices
from nightrec.recmodels.data.trends import Trends
from nightrec.recmodels.data.user_batch import SEEN, UserBatch
from nightrec.recmodels.kernels import NO_ITEM, RankedLists, get_entry_rows
from nightrec.recmodels.members import Member, Pairs, Reasons, Request
from nightrec.recmodels.members.registry import restore_member
from nightrec.recmodels.ranking.list_generation import FALLBACK_MEMBER, PublishedModel
from nightrec.recmodels.ranking.preference import BLEND_NAME
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.serving.model_reader import ModelReader
from nightrec.recmodels.serving.release import PrecomputedLists, Release
from nightrec.schemas import Manifest, columns, layout
from nightrec.schemas.config import RecommenderConfig
from nightrec.schemas.lists import ListsConfig

_Tree = dict[str, Any]
_CONVERTED_MEMBERS = ("slim", "dual_gcn", "rating_stack")  # Keys of the tree's "members".
_PROFILE_MATRICES = ("liked", "ages", "seen")  # Keys of its "profiles". Each is users x items.


class Format1Reader(ModelReader):
    """Reader for the single model file of format 1, which does not support partial loading."""

    manifest: Manifest  # Models could not be saved from Python before format 2.

    @override
    def read_release(self, user_ids: Collection[str] | None = None) -> Release:
        tree = self.read_weights(layout.FORMAT_1_MODEL)
        fold = _convert_fold(tree, self.manifest)
        members = {
            name: restore_member({"kind": name, "version": 1, "fields": fields})
            for name, fields in _convert_member_fields(tree, len(fold.users), self.manifest).items()
        }
        model = _select_substitute_model(tree, members, self.manifest)
        settings = _convert_list_settings(tree, fold)
        published_lists = _read_published_lists(self.directory, fold, settings.length)
        members[_PublishedListsMember.name] = _PublishedListsMember(published_lists, model)
        replay_model = None
        if tree["name"] != FALLBACK_MEMBER:
            replay_model = _ReplayModel(_PublishedListsMember.name)
        return Release(
            model=model,
            members=members,
            fold=fold,
            # Format 1 did not store the attribute tables.
            policy=Policy(RecommenderConfig.model_construct(lists=settings)),
            as_of=self.manifest.as_of,
            records=self.manifest.models,
            precomputed_lists=PrecomputedLists(tree["name"], replay_model),
        )

    @override
    def read_user_ids(self) -> pl.Series:
        return self.read_weights(layout.FORMAT_1_MODEL)["catalogue"]["user_ids"]

    @override
    def read_item_ids(self) -> pl.Series:
        return self.read_weights(layout.FORMAT_1_MODEL)["catalogue"]["item_ids"]

    @override
    def has_user_weights(self, name: str) -> bool:
        return name == layout.FORMAT_1_MODEL

    @override
    def read_weights_without_users(self, name: str, user_ids: list[str]) -> Any:
        tree = self.read_weights(name)
        if self.has_user_weights(name):
            _remove_users(tree, user_ids)
        return tree


class _PublishedListsMember(Member):
    """Member that replays published lists, and extends full lists with `substitute_model`.

    Attributes:
        published_lists: One list for each user of the fold.
        substitute_model: Ranks the items that follow a full list.
    """

    published_lists: RankedLists
    substitute_model: PublishedModel

    name = "(published)"
    role = "baseline"

    @classmethod
    @override
    def fit(cls, *_: object) -> NoReturn:
        raise TypeError("Published lists are read from a release, and cannot be fitted.")

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        result = RankedLists.create_empty(len(request.users), k)
        substitute_items = self.substitute_model.rank(request, k).items
        for row, user_index in enumerate(request.users.rows):
            items = self.published_lists.items[user_index]
            scores = self.published_lists.scores[user_index]
            if items[-1] != NO_ITEM:
                extra_items = substitute_items[row][~np.isin(substitute_items[row], items)]
                # These scores only preserve the order.
                extra_scores = scores[-1] / np.arange(2, len(extra_items) + 2)
                items = np.append(items, extra_items)
                scores = np.append(scores, extra_scores)
            positions = np.flatnonzero((items != NO_ITEM) & request.rules.allowed[items])[:k]
            result.items[row, : len(positions)] = items[positions]
            result.scores[row, : len(positions)] = scores[positions]
        return result


class _ReplayModel(PublishedModel):
    """Published model that cites SLIM's terms and gives no reason text, as format 1 did."""

    @override
    def explain_rows(self, request: Request, pairs: Pairs, origins: np.ndarray) -> Reasons:
        slim = request.members.get("slim")
        if not slim:
            return Reasons.from_text(None, len(origins))
        request = request.with_rules(citable=np.ones(request.users.n_items, bool))
        return Reasons(slim.reasons(request, pairs).because, np.full(len(origins), None))


def _convert_fold(tree: _Tree, manifest: Manifest) -> Fold:
    stored_catalogue = tree["catalogue"]
    item_ids = stored_catalogue["item_ids"]
    titles = stored_catalogue["titles"]
    if titles is None:
        titles = item_ids.clear(len(item_ids))
    catalogue = Catalogue(
        item_ids,
        stored_catalogue["available"],
        titles,
        stored_catalogue["categories"],
        stored_catalogue["item_fields"],
    )
    users = _convert_users(tree)
    trends = codec.validate_tree(Trends, tree["trends"])
    has_timestamps = manifest.split.kind == "time"
    return Fold(users, catalogue, trends, trends.half_lives[0], has_timestamps, len(users))


def _convert_users(tree: _Tree) -> UserBatch:
    """Create one event per positive or seen user-item pair, since format 1 stored no events."""
    profiles = tree["profiles"]
    cutoff_day = float(tree["model"]["trained_through"])
    pairs = ((profiles["liked"] > 0) + (profiles["seen"] > 0)).sorted_indices()
    user_count, item_count = pairs.shape
    cells = (get_entry_rows(pairs), pairs.indices)
    times = cutoff_day - profiles["ages"][cells].astype(float)
    strengths = profiles["liked"][cells]
    flags = (profiles["seen"][cells] * SEEN).astype(np.uint8)
    return UserBatch(
        tree["catalogue"]["user_ids"],
        np.arange(user_count, dtype=np.int32),
        cutoff_day,
        item_count,
        pairs.indptr.astype(np.int64),
        pairs.indices.astype(np.int32),
        times,
        strengths,
        flags,
    )


def _convert_list_settings(tree: _Tree, fold: Fold) -> ListsConfig:
    rules = tree["rules"]
    return ListsConfig(
        length=rules["length"],
        similar=tree["similar_length"],
        repeats=rules["repeats"],
        deny=tuple(fold.catalogue.ids.filter(~rules["allowed"])),
        keep_stopped=True,
        max_per_category=rules["cap"],
    )


def _convert_member_fields(tree: _Tree, user_count: int, manifest: Manifest) -> dict[str, _Tree]:
    """Return the fields of each convertible member, as version 1 of that member stores them."""
    stored_members = tree["members"]
    fields = {
        "trending": tree["rules"]["fallback"] | manifest.models["trending"].settings,
        "item_graph": {"graph": tree["graph"]},
    }
    if "slim" in stored_members:
        fields["slim"] = stored_members["slim"]
    if slim_trend := _find_slim_trend(tree):
        mix = manifest.models["slim_trend"].settings
        fields["slim_trend"] = slim_trend | {"mix": mix, "memory_days": slim_trend["memory"]}
    # The node matrices of format 1 have the users' rows first, and then the items'.
    if gcn := stored_members.get("dual_gcn"):
        towers = []
        for weights in gcn["weights"]:
            nodes = weights["nodes"]
            towers.append(weights | {"users": nodes[:user_count], "items": nodes[user_count:]})
        fields["dual_gcn"] = gcn | {"parameters": towers}
    if ratings := stored_members.get("rating_stack"):
        table = np.hstack([*ratings["nodes"], ratings["counts"][:, None]]).astype(np.float32)
        embeddings = {
            "users": table[:user_count],
            "items": table[user_count:-1],
            "widths": [nodes.shape[1] for nodes in ratings["nodes"]],
        }
        fields["rating_stack"] = {"trained": ratings | embeddings}
    return fields


def _find_slim_trend(tree: _Tree) -> _Tree | None:
    """Return the SlimTrend object, which is the click model or is nested in that ranker."""
    click_model = tree["model"].get("clicks", tree["model"])
    if click_model["$class"] == "SlimTrend":
        return click_model
    return click_model.get("proposer", {}).get("slim_trend")


def _select_substitute_model(
    tree: _Tree, members: dict[str, Member], manifest: Manifest
) -> PublishedModel:
    """Select the published model if it is a generator, else the generator of largest `quota`."""
    blend = manifest.models[BLEND_NAME].settings if tree["name"] == BLEND_NAME else {}
    click_model_name = blend.get("model", tree["name"])
    generators = [member for member in members.values() if member.role == "generator"]
    best = max(generators, key=lambda member: (member.name == click_model_name, member.quota))
    return PublishedModel(best.name, blend.get("preference", 0.0))


def _read_published_lists(directory: Path, fold: Fold, length: int) -> RankedLists:
    """Read the published lists in `directory`, omitting fallback rows, which are regenerated."""
    rows = pl.read_parquet(directory / layout.RECOMMENDATIONS)
    rows = rows.filter(pl.col(columns.SOURCE) != FALLBACK_MEMBER)
    user_indices = lookup_indices(fold.users.ids, rows[columns.USER])
    positions = rows[columns.RANK].to_numpy() - 1
    lists = RankedLists.create_empty(len(fold.users), length)
    lists.items[user_indices, positions] = lookup_indices(fold.catalogue.ids, rows[columns.ITEM])
    lists.scores[user_indices, positions] = rows[columns.SCORE].to_numpy()
    return lists


def _remove_users(tree: _Tree, user_ids: list[str]) -> None:
    """Remove the rows of `user_ids` from `tree` in place.

    Fields that `read_release` does not use are deleted, because the rankers duplicate user data.
    """
    catalogue = tree["catalogue"]
    removed_indices = lookup_indices(catalogue["user_ids"], user_ids)

    def drop_rows(values: Any) -> Any:
        """Drop `removed_indices` from `values`, whose leading rows correspond to users."""
        return values[np.delete(np.arange(values.shape[0]), removed_indices)]

    catalogue["user_ids"] = drop_rows(catalogue["user_ids"])
    catalogue["user_fields"] = {}
    tree["profiles"] = {name: drop_rows(tree["profiles"][name]) for name in _PROFILE_MATRICES}
    model = _find_slim_trend(tree) or {"$class": ""}
    tree["model"] = model | {"trained_through": tree["model"]["trained_through"]}
    members = tree["members"]
    tree["members"] = {name: members[name] for name in _CONVERTED_MEMBERS if name in members}
    if gcn := members.get("dual_gcn"):
        for tower in gcn["towers"]:
            tower["users"] = drop_rows(tower["users"])
        for weights in gcn["weights"]:
            weights["nodes"] = drop_rows(weights["nodes"])
    if ratings := members.get("rating_stack"):
        ratings["nodes"] = [drop_rows(nodes) for nodes in ratings["nodes"]]
        ratings["counts"] = drop_rows(ratings["counts"])
        ratings["n_users"] = len(catalogue["user_ids"])
