"""Evaluation on randomly exposed user-item pairs, whose outcomes are free of exposure bias."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import UNKNOWN, EventLog, Fold, lookup_indices, metrics
from nightrec.recmodels.data.user_batch import DISLIKED, SEEN, SHOWN
from nightrec.recmodels.evaluation.selection import ModelSelection
from nightrec.recmodels.kernels import Compute, get_entry_rows, to_canonical_csr
from nightrec.recmodels.members import Member, Request
from nightrec.recmodels.members.base import LIST_PRODUCING_ROLES
from nightrec.recmodels.ranking import preference
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.training import Fits, get_fitted_members
from nightrec.schemas import Metrics
from nightrec.schemas.config import EvaluationConfig

_PREFERENCE_TOWER = "(preference tower)"  # A key that no member can have.


def measure_unbiased(
    sample: EventLog,
    fold: Fold,
    fits: Fits,
    selection: ModelSelection,
    config: EvaluationConfig,
    compute: Compute,
) -> dict[str, Metrics]:
    """Evaluate each model's ranking of the items in `sample`, excluding pairs logged in `fold`.

    Args:
        sample: The events of the random exposures, positive or not.
        fold: The data before the final cutoff.
        fits: The fits at that cutoff.
        selection: The model to publish, which is also evaluated.
        config: The list length and the maximum number of users.
        compute: The thread budget.

    Returns:
        Each model's accuracy metrics, by name. The dual GCN's include `preference_ndcg`, for its
        preference tower alone. The result is empty unless both positive and negative pairs remain.
    """
    exposures, positives = _build_sample_matrices(sample, fold)
    user_indices = np.flatnonzero(np.diff(positives.indptr))[: config.max_users]
    if not len(user_indices) or exposures.nnz == positives.nnz:
        return {}
    members = get_fitted_members(fits)
    models = _collect_models(members, selection)

    def generate_block_lists(block: Request, rows: slice) -> dict[str, np.ndarray]:
        unexposed = sparse.csr_array(exposures[user_indices[rows]].toarray() == 0)
        users = replace(block.users, hidden=unexposed)
        request = Request(replace(block.fold, users=users), block.rules, members)
        return {name: model.generate_lists(request).items for name, model in models.items()}

    all_items = np.ones(fold.users.n_items, bool)
    rules = Rules(config.k, all_items, all_items, False, fold.catalogue.categories)
    request = Request(fold.take(user_indices), rules, members)
    blocks = request.map_blocks(generate_block_lists, compute)
    results: dict[str, Metrics] = {}
    for name in models:
        lists = np.vstack([block[name] for block in blocks])
        accuracy = metrics.compute_accuracy(lists, positives[user_indices])
        results[name] = {"users": len(user_indices)}
        results[name] |= {metric: float(values.mean()) for metric, values in accuracy.items()}
    if tower_metrics := results.pop(_PREFERENCE_TOWER, None):
        results[preference.REQUIRED_MEMBER]["preference_ndcg"] = tower_metrics["ndcg"]
    return results


def _build_sample_matrices(
    sample: EventLog, fold: Fold
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the exposure and positive matrices of `sample`, as users x items of `fold`."""
    logged = fold.users.liked + fold.users.build_flag_matrix(SEEN | SHOWN | DISLIKED)
    fold_user_indices = lookup_indices(fold.users.ids, sample.user_ids)
    fold_item_indices = lookup_indices(fold.catalogue.ids, sample.item_ids)

    def build_matrix(sample_users: np.ndarray, sample_items: np.ndarray) -> sparse.csr_array:
        cells = np.stack([fold_user_indices[sample_users], fold_item_indices[sample_items]])
        cells = cells[:, (cells != UNKNOWN).all(axis=0)]
        counts = sparse.csr_array((np.ones(cells.shape[1]), tuple(cells)), logged.shape)
        return to_canonical_csr((counts > 0) > (logged > 0))  # Sampled, and not logged.

    positives = sample.users.liked
    return (
        build_matrix(sample.user, sample.item),
        build_matrix(get_entry_rows(positives), positives.indices),
    )


def _collect_models(
    members: Mapping[str, Member], selection: ModelSelection
) -> dict[str, PublishedModel]:
    models = {
        name: PublishedModel(name)
        for name, member in members.items()
        if member.role in LIST_PRODUCING_ROLES
    }
    models[selection.model.name] = selection.model
    if preference.REQUIRED_MEMBER in members:
        models[_PREFERENCE_TOWER] = PublishedModel(preference.REQUIRED_MEMBER, 1.0)
    return models
