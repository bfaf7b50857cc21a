"""The counts of the users, events and items that a release's heuristics affected."""

from nightrec.recmodels.data import Fold
from nightrec.schemas.heuristics import HeuristicCounts
from nightrec.schemas.lists import ListRules


def count_heuristic_effects(fold: Fold, settings: ListRules) -> HeuristicCounts | None:
    """Return the counts for the final `fold` under the main list's `settings`.

    The result is None for a release of format 1 or 2, which recorded no counts.
    """
    if fold.feedback_counts is None:
        return None
    return HeuristicCounts(
        **fold.feedback_counts.model_dump(),
        discontinued_items=0 if settings.keep_stopped else int(fold.is_discontinued.sum()),
        unavailable_items=int((~fold.catalogue.available).sum()),
    )
