"""The item-item graph: each item's nearest neighbours by the cosine similarity of their users."""

from functools import cached_property
from typing import Self, override

import numpy as np
from pydantic import Field
from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import (
    gather_entries,
    get_entry_rows,
    product,
    replace_values,
    sum_columns,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.neighbours import find_nearest_neighbours
from nightrec.recmodels.members import (
    Between,
    Context,
    Feature,
    FeatureMember,
    Pairs,
    Request,
    Size,
)
from nightrec.schemas import ModelConfig, Section

_SHRINKAGE = 3.0  # Added to each squared norm, which lowers the similarities of rare items.
_HISTORY_LENGTH_EXPONENT = -0.25  # A user's weight falls with the length of their history.
_MAX_HISTORY_ITEMS = 2000  # A longer history is treated as a crawler's. Its cost is quadratic.


class ItemGraphSettings(Section):
    """The section `[models.item_graph]`."""

    neighbours: int = Field(50, ge=1, le=1000)
    """The number of nearest neighbours that are kept for each item."""
    half_life_days: float = Field(120.0, gt=0)
    """The half-life of the training data, at the log's time scale."""


class ItemGraphMember(FeatureMember):
    """Supplies the similar items, and each candidate's mean similarity to a user's history.

    Attributes:
        graph: Items x items of similarities. Each row contains that item's neighbours.
    """

    graph: sparse.csr_array

    name = "item_graph"
    about = "How near an item is to the user's history, by who else used it."
    Settings = ItemGraphSettings
    search_space = {"half_life_days": Between(7, 2000)}
    automatic = True
    essential = True

    @classmethod
    @override
    def parse_settings(cls, config: ModelConfig) -> ItemGraphSettings:
        """Parse the settings, raising `neighbours` to at least `lists.similar`."""
        values = dict(super().parse_settings(config))
        values["neighbours"] = max(values["neighbours"], config.lists.similar)
        return ItemGraphSettings(**values)

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: ItemGraphSettings, context: Context) -> Self:
        """Build the cosine nearest-neighbour graph from the weighted histories of `fold`.

        Events decay at `half_life_days` times the time scale. A user's weight is proportional to
        the history length raised to `_HISTORY_LENGTH_EXPONENT`.
        """
        histories = fold.users.apply_decay(fold.scale_half_life(settings.half_life_days))
        lengths = np.diff(histories.indptr)
        user_weights = (np.maximum(lengths, 1) / max(lengths.mean(), 1)) ** _HISTORY_LENGTH_EXPONENT
        user_weights[lengths > _MAX_HISTORY_ITEMS] = 0
        histories = replace_values(
            histories, histories.data * np.repeat(user_weights.astype(np.float32), lengths)
        )
        histories = to_canonical_csr(histories)
        norms = np.sqrt(sum_columns(histories, squared=True) + _SHRINKAGE)
        items = np.arange(histories.shape[1])
        return cls(
            find_nearest_neighbours(histories, norms, items, settings.neighbours, context.compute)
        )

    @classmethod
    @override
    def memory(cls, size: Size, settings: ItemGraphSettings) -> dict[str, float]:
        return {"neighbours": 32.0 * size.items * settings.neighbours + 16 * size.events}

    @cached_property
    def graph_with_self_loops(self) -> sparse.csr_array:
        """`graph`, with a similarity of 1 between each item and itself."""
        return to_canonical_csr(
            self.graph + sparse.eye_array(self.graph.shape[0], dtype=np.float32)
        )

    @cached_property
    def graph_by_target(self) -> sparse.csr_array:
        """The transpose of `graph`: each row has the items whose neighbour that item is."""
        return to_canonical_csr(self.graph.T)

    @override
    def similar(self, items: np.ndarray) -> sparse.csr_array:
        return self.graph[items]

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        similarities = request.memoize(self, lambda: self._compute_mean_similarities(request))
        return [
            Feature.from_scores(name, gather_entries(matrix, *pairs))
            for name, matrix in similarities.items()
        ]

    def _compute_mean_similarities(self, request: Request) -> dict[str, sparse.csr_array]:
        recent_histories = request.users.apply_decay(request.fold.recent_half_life)
        return {
            "item_similarity": product(divide_by_row_sums(request.users.liked), self.graph),
            "recent_item_similarity": product(divide_by_row_sums(recent_histories), self.graph),
        }


def divide_by_row_sums(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return `matrix`, whose entries must be positive, with each row scaled to a sum of 1."""
    rows = get_entry_rows(matrix)
    return replace_values(matrix, matrix.data / np.bincount(rows, matrix.data)[rows])
