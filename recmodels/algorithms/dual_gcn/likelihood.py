"""The gradient of the click log's cross-entropy with respect to the towers' output vectors.

The gradient for a tower's logit is `probability - posterior`. Each training step is therefore an
E step followed by one gradient step of the M step, which equals back-propagation through
P(click) = P(preference) * P(exposure).
"""

import warnings

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from nightrec.recmodels.algorithms.dual_gcn.settings import DualGCNSettings
from nightrec.recmodels.algorithms.dual_gcn.tower import DeviceCsr
from nightrec.recmodels.kernels import get_entry_rows, replace_values, split_into_slices

# The maximum number of user-item pairs for which the loss is exact instead of sampled.
MAX_EXACT_PAIRS = 1 << 18
# The number of sampled pairs per chunk, chosen so that their scores fit in the CPU cache.
_CHUNK_PAIRS = 1 << 18
_MIN_NO_CLICK_PROBABILITY = 1e-6


def compute_posteriors(preference: Tensor, exposure: Tensor) -> tuple[Tensor, Tensor]:
    """Return the posteriors of the priors `preference` and `exposure`, given a non-click."""
    click = preference * exposure
    no_click = (1 - click).clamp_(min=_MIN_NO_CLICK_PROBABILITY)
    return (preference - click).div_(no_click), (exposure - click).div_(no_click)


class Likelihood:
    """The loss over all user-item pairs: exact for logged pairs, and sampled for the others.

    At each step, the users and the items are partitioned at random into the same number of groups,
    and each user is paired with the items of their group. The estimate is unbiased, and
    includes negatives for every vector at every step. With one group, the estimate is exact.

    Args:
        clicks: Click weights of shape (n_users, n_items).
        impressions: A matrix of the same shape, which is positive where an item was shown.
        propensities: Exposure probabilities that broadcast to that shape. Used only if `variant` is
            `"ipw"`.
        settings: The hyperparameters.
        device: The device to compute on.
    """

    def __init__(
        self,
        clicks: sparse.csr_array,
        impressions: sparse.csr_array,
        propensities: np.ndarray,
        settings: DualGCNSettings,
        device: torch.device,
    ) -> None:
        self._settings = settings
        self._device = device
        self._user_count, self._item_count = clicks.shape
        is_exact = self._user_count * self._item_count <= MAX_EXACT_PAIRS
        self._group_count = 1 if is_exact else -(-self._item_count // settings.negatives)

        # A click is stored as its weight, and an unclicked impression as minus its weight.
        unclicked = (impressions > 0) > (clicks > 0)
        logged = (clicks - unclicked.astype(np.float32) * settings.impression_weight).tocsr()
        logged.sort_indices()
        users = get_entry_rows(logged)
        self._by_user = DeviceCsr(logged, device)
        # Its values are the indices of the same entries in `_by_user`.
        self._by_item = DeviceCsr(replace_values(logged, np.arange(logged.nnz)).T.tocsr(), device)
        self._entry_users = torch.as_tensor(users, device=device)
        self._entry_items = self._by_user.indices
        self._entry_labels = (self._by_user.values > 0).float()
        self._entry_weights = self._by_user.values.abs()

        self._user_trust = None
        if unclicked.nnz and settings.variant == "dual":
            trust = np.where(np.diff(unclicked.indptr) > 0, settings.impression_trust, 0)
            self._user_trust = torch.as_tensor(trust, dtype=torch.float32, device=device)
        self._inverse_propensities = None
        if settings.variant == "ipw":
            entry_propensities = np.broadcast_to(propensities, clicks.shape)[users, logged.indices]
            inverses = 1 / np.maximum(entry_propensities, settings.min_propensity)
            self._inverse_propensities = torch.as_tensor(
                inverses, dtype=torch.float32, device=device
            )

    def compute_gradients(self, towers: list[Tensor], generator: torch.Generator) -> list[Tensor]:
        """Return the gradient of the summed loss with respect to each element of `towers`.

        Args:
            towers: The node vectors of the preference tower, and then of any exposure tower.
            generator: The source of the random partition.
        """
        gradients = [
            self._compute_logged_gradient(vectors, is_exposure=index > 0)
            for index, vectors in enumerate(towers)
        ]
        self._add_unlogged_gradients(towers, gradients, generator)
        return gradients

    def _compute_logged_gradient(self, vectors: Tensor, is_exposure: bool) -> Tensor:
        users = vectors[: self._user_count]
        items = vectors[self._user_count :]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            pattern = torch.sparse_csr_tensor(
                self._by_user.indptr,
                self._entry_items,
                self._entry_weights,
                (self._user_count, self._item_count),
                check_invariants=False,
            )
        logits = torch.sparse.sampled_addmm(pattern, users, items.T, beta=0).values()
        probabilities = logits.sigmoid_()
        labels = 1 if is_exposure else self._entry_labels  # Every logged pair was exposed.
        logit_gradients = probabilities - labels
        if (inverses := self._inverse_propensities) is not None:
            # A click represents 1 / p positives, and all but one of them are among the negatives.
            hidden_positives = self._entry_labels * (inverses - 1) * self._settings.negative_weight
            logit_gradients = logit_gradients * inverses - hidden_positives * probabilities
        logit_gradients *= self._entry_weights
        transposed = logit_gradients.index_select(0, self._by_item.values)
        user_gradient = self._by_user.multiply(items, logit_gradients)
        item_gradient = self._by_item.multiply(users, transposed)
        return torch.cat([user_gradient, item_gradient])

    def _add_unlogged_gradients(
        self, towers: list[Tensor], gradients: list[Tensor], generator: torch.Generator
    ) -> None:
        """Add the sampled gradient of the pairs that are not in the log to `gradients`."""
        user_count = self._user_count
        user_groups, user_slots = self._sample_partition(user_count, generator)
        item_groups, item_slots = self._sample_partition(self._item_count, generator)
        users_per_group = user_groups.shape[1]
        items_per_group = item_groups.shape[1]
        pairs_per_group = users_per_group * items_per_group

        chunks = split_into_slices(self._group_count, max(1, _CHUNK_PAIRS // pairs_per_group))
        logged_cells = self._find_logged_cells(
            user_slots, item_slots, users_per_group, items_per_group
        )
        stops = torch.tensor(
            [chunk.stop * pairs_per_group for chunk in chunks], device=self._device
        )
        chunk_cells = logged_cells.tensor_split(torch.searchsorted(logged_cells, stops).tolist())

        # Chunk by chunk, these copies of the vectors are overwritten with their gradients.
        user_buffers = [_gather_groups(vectors[:user_count], user_groups) for vectors in towers]
        item_buffers = [_gather_groups(vectors[user_count:], item_groups) for vectors in towers]
        trust = None
        if self._user_trust is not None:
            trust = _gather_groups(self._user_trust[:, None], user_groups)
        for chunk, cells in zip(chunks, chunk_cells, strict=False):
            _overwrite_with_gradients(
                [buffer[chunk] for buffer in user_buffers],
                [buffer[chunk] for buffer in item_buffers],
                logged_cells=cells - chunk.start * pairs_per_group,
                trust=None if trust is None else trust[chunk],
            )

        # Each pair is sampled with probability 1 / group_count.
        scale = self._settings.negative_weight * self._group_count
        for gradient, users, items in zip(gradients, user_buffers, item_buffers, strict=True):
            gradient[:user_count].add_(users.flatten(0, 1).index_select(0, user_slots), alpha=scale)
            gradient[user_count:].add_(items.flatten(0, 1).index_select(0, item_slots), alpha=scale)

    def _sample_partition(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Partition `range(count)` at random into groups of equal size.

        Returns:
            The members, of shape (n_groups, group_size), in which a value of `count` or more is
            padding, and each index's slot in that array when it is flattened.
        """
        slot_count = -(-count // self._group_count) * self._group_count
        members = torch.randperm(slot_count, generator=generator).to(self._device)
        slots = torch.empty_like(members)
        slots[members] = torch.arange(slot_count, device=self._device)
        return members.view(self._group_count, -1), slots[:count]

    def _find_logged_cells(
        self, user_slots: Tensor, item_slots: Tensor, users_per_group: int, items_per_group: int
    ) -> Tensor:
        """Return the sorted flat indices of logged pairs in the groups x users x items sample."""
        user_group = (user_slots // users_per_group).index_select(0, self._entry_users)
        item_group = (item_slots // items_per_group).index_select(0, self._entry_items)
        entries = (user_group == item_group).nonzero()[:, 0]
        rows = user_slots[self._entry_users[entries]]
        columns = item_slots[self._entry_items[entries]] % items_per_group
        return (rows * items_per_group + columns).sort().values


def _gather_groups(vectors: Tensor, groups: Tensor) -> Tensor:
    """Return `vectors[groups]`, with zeros for padding indices so that they add no gradient."""
    members = groups.flatten()
    gathered = vectors.index_select(0, members.clamp(max=len(vectors) - 1))
    gathered[(members >= len(vectors)).nonzero()[:, 0]] = 0
    return gathered.view(*groups.shape, -1)


def _overwrite_with_gradients(
    user_blocks: list[Tensor], item_blocks: list[Tensor], logged_cells: Tensor, trust: Tensor | None
) -> None:
    """Overwrite `user_blocks` and `item_blocks` with the gradients of their unlogged non-clicks.

    Args:
        user_blocks: For each tower, shape (n_groups, users_per_group, width).
        item_blocks: For each tower, shape (n_groups, items_per_group, width).
        logged_cells: The flat indices of the pairs to skip.
        trust: Each user's `impression_trust`, of shape (n_groups, users_per_group, 1), or None.
    """
    blocks = list(zip(user_blocks, item_blocks, strict=True))
    probabilities = [torch.bmm(users, items.mT).sigmoid_() for users, items in blocks]
    logit_gradients = _compute_no_click_gradients(probabilities, trust)
    for logit_gradient, (users, items) in zip(logit_gradients, blocks, strict=True):
        logit_gradient.view(-1)[logged_cells] = 0
        user_gradient = torch.bmm(logit_gradient, items)
        items[:] = torch.bmm(logit_gradient.mT, users)
        users[:] = user_gradient


def _compute_no_click_gradients(probabilities: list[Tensor], trust: Tensor | None) -> list[Tensor]:
    """Return each tower's logit gradient for a non-click, computed in place in `probabilities`."""
    if len(probabilities) == 1:
        return probabilities
    preference, exposure = probabilities
    preference_posterior, exposure_posterior = compute_posteriors(preference, exposure)
    if trust is not None:
        # An item outside a user's impressions was not exposed, and is no evidence on preference.
        preference_posterior.lerp_(preference, trust)
        exposure_posterior.mul_(1 - trust)
    return [preference.sub_(preference_posterior), exposure.sub_(exposure_posterior)]
