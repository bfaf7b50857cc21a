"""The aggregates of the log that a release verifies its reasons and similar items against."""

from dataclasses import dataclass
from typing import Self

from nightrec.recmodels.data.associations import Associations
from nightrec.recmodels.data.item_activity import ItemActivity
from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.kernels import Compute


@dataclass(frozen=True, eq=False)
class LogStatistics:
    """Statistics of items and of pairs of items, which identify no user.

    They are computed once for a release and stored in it, so that a query reads no other user.

    Attributes:
        activity: Which items are new, rising or popular.
        associations: Which items share users.
    """

    activity: ItemActivity
    associations: Associations

    @classmethod
    def from_users(cls, users: UserBatch, time_scale: float | None, compute: Compute) -> Self:
        """Aggregate all `users` of a fold. `time_scale` is None if the log has no timestamps."""
        activity = ItemActivity.from_users(users, time_scale)
        return cls(activity, Associations.from_users(users, activity.user_counts, compute))
