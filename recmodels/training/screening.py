"""Screening: skipping optional members with a negligible contribution in the training windows."""

from collections.abc import Sequence
from typing import override

import numpy as np
import polars as pl

from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import NO_ITEM, gather_list_values
from nightrec.recmodels.members import Request
from nightrec.recmodels.members.base import WindowObserver
from nightrec.recmodels.members.registry import find_dependents

# A member is skipped only with at least these window and hit counts,
_MIN_WINDOW_COUNT = 2
_MIN_HIT_COUNT = 200
# if its NDCG is under this fraction of the best generator's in every window,
_MIN_RELATIVE_NDCG = 0.25
# and if at most this fraction of all hits would be lost without it.
_MAX_UNIQUE_HIT_FRACTION = 0.03


class Screening(WindowObserver):
    """Measures each generator's NDCG and unique hits among a window's candidates."""

    name = "screening"

    @staticmethod
    @override
    def observe(request: Request, truth: GroundTruth) -> pl.DataFrame:
        """Return one row of contribution statistics for each generator in `request`.

        Returns:
            The columns `member` (the generator's name), `ndcg` (the NDCG against `truth`, summed
            over users), `unique_hits` (the hits proposed only by the generator and its dependents)
            and `hits` (the distinct hits of all generators).
        """
        proposals = {
            name: member.candidates(request, max(member.quota, truth.k)).items
            for name, member in request.members.items()
            if member.role == "generator"
        }
        hit_count = _count_distinct_hits(list(proposals.values()), truth)
        rows = []
        for name, items in proposals.items():
            dependents = find_dependents(name, proposals)
            other_proposals = [proposals[other] for other in proposals if other not in dependents]
            unique_hit_count = hit_count - _count_distinct_hits(other_proposals, truth)
            rows.append((name, truth.compute_ndcg(items).sum(), unique_hit_count, hit_count))
        return pl.DataFrame(rows, ["member", "ndcg", "unique_hits", "hits"], orient="row")


def find_screening_reason(name: str, windows: Sequence[pl.DataFrame]) -> str | None:
    """Return a note on why the member `name` is skipped, or None if it should be fitted.

    Args:
        name: The member's name.
        windows: The rows of `Screening.observe` for each training window.
    """
    if len(windows) < _MIN_WINDOW_COUNT:
        return None
    if not all("member" in window and name in window["member"] for window in windows):
        return None
    window_totals = [
        window.group_by("member").sum().with_columns(pl.col("ndcg") / pl.max("ndcg"))
        for window in windows
    ]
    member_totals = pl.concat(window_totals).filter(member=name)
    summary = member_totals.select(pl.max("ndcg"), pl.sum("unique_hits", "hits"))
    relative_ndcg, unique_hit_count, hit_count = summary.row(0)
    adds_nothing = (
        hit_count >= _MIN_HIT_COUNT
        and relative_ndcg < _MIN_RELATIVE_NDCG
        and unique_hit_count <= _MAX_UNIQUE_HIT_FRACTION * hit_count
    )
    if not adds_nothing:
        return None
    return (
        f"{name} is skipped tonight. In the first {len(windows)} windows its NDCG was at most "
        f"{relative_ndcg:.0%} of the best member's, and it brought {unique_hit_count:,} of "
        f"{hit_count:,} hits."
    )


def _count_distinct_hits(proposals: list[np.ndarray], truth: GroundTruth) -> int:
    """Count the relevant user-item pairs that are in any of the users x items `proposals`."""
    if not proposals:
        return 0
    items = np.sort(np.hstack(proposals), axis=1)
    is_first_occurrence = np.diff(items, prepend=NO_ITEM) != 0
    return int(np.count_nonzero(gather_list_values(truth.items, items)[is_first_occurrence]))
