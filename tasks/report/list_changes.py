"""The differences between a candidate's lists and the live release's lists."""

from dataclasses import dataclass

from nightrec.schemas.manifest import Manifest


@dataclass(frozen=True)
class ListChanges:
    """The differences between the candidate and live main lists, for users in both releases.

    Attributes:
        live: The manifest of the live release.
        churn: The fraction of the candidate's (user, item) pairs that are new.
        fallback_churn: The fraction of the fallback list's items that are new.
        share_changes: Pairs of an item id and the change in the fraction of lists with that item.
            The largest increases come first, and then the largest decreases.
    """

    live: Manifest
    churn: float
    fallback_churn: float
    share_changes: list[tuple[str, float]]
