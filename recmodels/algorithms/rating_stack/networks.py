"""The rating stack's base learners: dot-product and dense networks on user and item embeddings."""

import math
from typing import NamedTuple, override

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from nightrec.recmodels.algorithms import torch_setup
from nightrec.recmodels.algorithms.dual_gcn.tower import InteractionGraph, propagate_once
from nightrec.recmodels.algorithms.optimizer import Adam, anneal_learning_rate
from nightrec.recmodels.algorithms.rating_stack.settings import RatingStackSettings
from nightrec.recmodels.algorithms.rating_stack.trained import HIDDEN_UNITS
from nightrec.recmodels.kernels import split_into_slices, to_canonical_csr

_INITIAL_EMBEDDING_STD = 0.03
# The weight of the neighbours' implicit embeddings, relative to a node's explicit embedding.
_IMPLICIT_WEIGHT = 4.0
# A node's training noise has the standard deviation
# _NOISE_SCALE / sqrt(l2 + _PRECISION_PER_RATING * rating count).
_NOISE_SCALE = 0.5
_PRECISION_PER_RATING = 0.05
_UNIT_VARIANCE_RANGE = (-(3**0.5), 3**0.5)  # The bounds of a unit-variance uniform distribution.
_MIN_EPOCHS = 2
_ADAM_BETA2 = 0.99


class Architecture(NamedTuple):
    """The architecture of one base learner.

    Attributes:
        is_dense: Whether a hidden layer combines the two embeddings, instead of a dot product.
        embedding_size: The embedding size, without the bias column.
    """

    is_dense: bool
    embedding_size: int

    @property
    def name(self) -> str:
        """The base learner's name, such as `dot_8`."""
        return f"{'dense' if self.is_dense else 'dot'}_{self.embedding_size}"

    @property
    def width(self) -> int:
        """The length of a node vector: the embedding size plus one bias element."""
        return self.embedding_size + 1


class PredictionHead(nn.Module):
    """Maps a user's and an item's vector to a standardised rating."""

    def __init__(self, architecture: Architecture, generator: torch.Generator) -> None:
        super().__init__()
        self.layers = None
        if architecture.is_dense:
            input_size = 2 * architecture.width
            hidden = torch_setup.create_seeded_linear(input_size, HIDDEN_UNITS, generator)
            output = torch_setup.create_seeded_linear(HIDDEN_UNITS, 1, generator)
            self.layers = nn.Sequential(hidden, nn.ReLU(), output)

    @override
    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        biases = users[:, -1] + items[:, -1]
        if self.layers is not None:
            return biases + self.layers(torch.cat([users, items], dim=1))[:, 0]
        return biases + (users * items).sum(1) - users[:, -1] * items[:, -1]


class DeviceRatings:
    """The training ratings as device tensors. User nodes precede item nodes.

    Attributes:
        user_nodes: The node index of each rating's user.
        item_nodes: The node index of each rating's item.
        targets: The standardised ratings.
        graph: The graph of the rated pairs.
        counts: Shape (n_nodes, 1). Each node's number of ratings.
    """

    def __init__(
        self,
        users: np.ndarray,
        items: np.ndarray,
        targets: np.ndarray,
        shape: tuple[int, int],
        device: torch.device,
    ) -> None:
        self.user_nodes = torch.tensor(users, device=device).long()
        self.item_nodes = torch.tensor(items + shape[0], device=device).long()
        self.targets = torch.tensor(targets, dtype=torch.float32, device=device)
        rated = to_canonical_csr(sparse.csr_array((np.ones(len(users)), (users, items)), shape) > 0)
        self.graph = InteractionGraph(rated, device)
        counts = torch.bincount(torch.cat([self.user_nodes, self.item_nodes]), minlength=sum(shape))
        self.counts = counts[:, None].float()


def train_network(
    ratings: DeviceRatings, architecture: Architecture, settings: RatingStackSettings, seed: int
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Train a base learner of `architecture` on `ratings`, with Adam on the squared error.

    A user's vector is the user's embedding plus the implicit embeddings of the rated items. An
    item's vector is defined symmetrically. Training adds noise that shrinks with the node's rating
    count, like the standard deviation of a Bayesian posterior.

    Returns:
        The node vectors, of shape (n_nodes, architecture.width) and zero for a node without
        ratings, and the weights of the prediction head.

    Raises:
        TrainingError: If training diverges.
    """
    device = ratings.targets.device
    generator = torch.Generator().manual_seed(seed)
    noise_generator = torch.Generator(device).manual_seed(seed)
    shape = (len(ratings.counts), architecture.width)
    embeddings = _create_embeddings(shape, generator, device)
    implicit_embeddings = _create_embeddings(shape, generator, device)
    head = PredictionHead(architecture, generator).to(device)
    optimizer = Adam(
        [embeddings, implicit_embeddings, *head.parameters()],
        weight_decay=settings.l2,
        beta2=_ADAM_BETA2,
    )
    precision = settings.l2 + _PRECISION_PER_RATING * ratings.counts
    noise_std = _NOISE_SCALE * precision.rsqrt().repeat(1, architecture.width)
    noise_std[:, -1] = 0  # No noise is added to the biases.

    rating_count = len(ratings.targets)
    batch_size = math.ceil(rating_count / math.ceil(rating_count / settings.batch_size))
    batches = split_into_slices(rating_count, batch_size)
    step_count = max(settings.steps, _MIN_EPOCHS * len(batches))

    def compute_vectors() -> Tensor:
        return embeddings + _IMPLICIT_WEIGHT * propagate_once(implicit_embeddings, ratings.graph)

    def sample_noise() -> Tensor:
        noise = torch.empty_like(embeddings)
        return noise_std * noise.uniform_(*_UNIT_VARIANCE_RANGE, generator=noise_generator)

    for step in range(step_count):
        batch = batches[step % len(batches)]
        vectors = compute_vectors() + sample_noise()
        users = vectors.index_select(0, ratings.user_nodes[batch])
        items = vectors.index_select(0, ratings.item_nodes[batch])
        squared_error = (head(users, items) - ratings.targets[batch]).square().sum()
        # Scaled to estimate the loss over all ratings, which `l2` is relative to.
        loss = squared_error * len(batches) / 2
        loss.backward()
        optimizer.step(anneal_learning_rate(settings.learning_rate, step / step_count))
    vectors = compute_vectors().detach() * (ratings.counts > 0)
    torch_setup.require_finite("A rating network", vectors, *head.parameters())
    return vectors.cpu().numpy(), torch_setup.export_weights(head)


def _create_embeddings(
    shape: tuple[int, int], generator: torch.Generator, device: torch.device
) -> nn.Parameter:
    return nn.Parameter(
        (_INITIAL_EMBEDDING_STD * torch.randn(shape, generator=generator)).to(device)
    )
