"""Ablations on the test window: the NDCG contribution of each member and ranker component."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nightrec.recmodels.data import metrics
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import Compute, gather_list_values
from nightrec.recmodels.members import Ranker, Request
from nightrec.recmodels.members.candidates import Candidates, generate_candidates
from nightrec.recmodels.members.registry import find_dependents
from nightrec.schemas import Metrics

_MAX_USERS = 600  # Each member costs one pass of the ranker over these users.


class _BlockTotals(NamedTuple):
    """Sums over one block of users."""

    recall: float
    candidate_count: int
    gains: dict[str, float]


def subsample_rows(
    request: Request, truth: GroundTruth, max_rows: int
) -> tuple[Request, GroundTruth]:
    """Restrict `request` and `truth` to at most `max_rows` evenly spaced rows."""
    rows = np.unique(np.linspace(0, len(request.users) - 1, max_rows).round().astype(int))
    return request.take(rows), truth.take(rows)


def ablate_members(
    ranker: Ranker, request: Request, truth: GroundTruth, compute: Compute
) -> dict[str, Any]:
    """Measure each member's NDCG gain on at most `_MAX_USERS` users, without refitting `ranker`.

    A gain is the NDCG decrease when the member's candidates are removed and its features are
    permuted, along with those of the members that depend on it.

    Returns:
        The ranker's `details` for the manifest: the candidates' recall, the candidate count per
        user, and each member's gain.
    """
    request, truth = subsample_rows(request, truth, _MAX_USERS)
    blocks = request.map_blocks(
        lambda block, rows: _ablate_block(ranker, block, truth.take(rows)), compute
    )
    user_count = len(request.users)
    return {
        "candidate_recall": sum(block.recall for block in blocks) / user_count,
        "candidates_per_user": sum(block.candidate_count for block in blocks) / user_count,
        "members": {
            name: {"gain": sum(block.gains[name] for block in blocks) / user_count}
            for name in blocks[0].gains
        },
    }


def ablate_parts(
    ranker: Ranker, request: Request, truth: GroundTruth, compute: Compute
) -> dict[str, Metrics]:
    """Measure the NDCG decrease of `ranker` in each of its `get_ablated_variants`.

    Returns:
        By component, the `gain`, and the `low` and `high` ends of a paired confidence interval.
    """
    variants = ranker.get_ablated_variants()
    if not variants:
        return {}

    def compute_block_gains(block: Request, rows: slice) -> dict[str, np.ndarray]:
        candidates = generate_candidates(block)
        block_truth = truth.take(rows)

        def compute_uncached_ndcg(model: Ranker) -> np.ndarray:
            # The variants share the ranker's name, which is the key of the cached logits.
            return _compute_ndcg(model, replace(candidates, logits={}), block, block_truth)

        full_ndcg = compute_uncached_ndcg(ranker)
        return {name: full_ndcg - compute_uncached_ndcg(model) for name, model in variants.items()}

    blocks = request.map_blocks(compute_block_gains, compute)
    results = {}
    for name in variants:
        gain = metrics.compute_mean_interval(np.concatenate([block[name] for block in blocks]))
        results[name] = {"gain": gain.mean, "low": gain.low, "high": gain.high}
    return results


def _ablate_block(ranker: Ranker, request: Request, truth: GroundTruth) -> _BlockTotals:
    candidates = generate_candidates(request)
    hit_counts = (gather_list_values(truth.items, candidates.items) > 0).sum(axis=1)
    recalls = hit_counts / np.diff(truth.items.indptr)
    full_ndcg = float(_compute_ndcg(ranker, candidates, request, truth).sum())
    gains = {}
    for name, features in candidates.features.items():
        if features:
            ablated = candidates.ablate_members(set(find_dependents(name, request.members)))
            gains[name] = full_ndcg - float(_compute_ndcg(ranker, ablated, request, truth).sum())
    return _BlockTotals(float(recalls.sum()), candidates.frame.height, gains)


def _compute_ndcg(
    ranker: Ranker, candidates: Candidates, request: Request, truth: GroundTruth
) -> np.ndarray:
    return truth.compute_ndcg(ranker.rank_candidates(candidates, request.members, truth.k).items)
