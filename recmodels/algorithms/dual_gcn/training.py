"""The dual GCN's training loop: full-graph Adam steps, with early stopping on NDCG."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse, special

from nightrec.recmodels.algorithms import torch_setup
from nightrec.recmodels.algorithms.dual_gcn.factors import Factors
from nightrec.recmodels.algorithms.dual_gcn.likelihood import Likelihood
from nightrec.recmodels.algorithms.dual_gcn.settings import DualGCNSettings
from nightrec.recmodels.algorithms.dual_gcn.tower import (
    BIAS_COLUMN_COUNT,
    InteractionGraph,
    Tower,
    compute_spectral_gap,
)
from nightrec.recmodels.algorithms.optimizer import Adam, anneal_learning_rate
from nightrec.recmodels.data import metrics
from nightrec.recmodels.kernels import get_entry_rows, replace_values, to_canonical_csr
from nightrec.recmodels.kernels.top_k import select_top_k, split_user_blocks

VALIDATION_INTERVAL_STEPS = 20
MAX_VALIDATION_USERS = 2000
_VALIDATION_LIST_LENGTH = 20
_ADAM_BETA2 = 0.99
# Caps the initial probability, so that its logit is finite on a dense matrix.
_MAX_INITIAL_PROBABILITY = 0.9
# Added to counts before their logarithm is taken.
_COUNT_SMOOTHING = 0.5

# The columns of the covariate matrix. The preference tower uses the first three.
_INTERCEPT, _ACTIVITY, _CLICK_RATE, _POPULARITY, _RECENCY = range(5)

type TowerWeights = dict[str, np.ndarray]


class Checkpoint(NamedTuple):
    """The state of all towers after a training step.

    Attributes:
        factors: The output vectors, for scoring.
        weights: The parameters, for a warm start.
        step: The number of steps taken.
    """

    factors: list[Factors]
    weights: list[TowerWeights]
    step: int


class _Penalty(NamedTuple):
    l2: float
    spectral: float


class Trainer:
    """Trains the towers on one click matrix. Each step propagates over the whole graph once.

    Args:
        clicks: Click weights of shape (n_users, n_items).
        impressions: A matrix of the same shape, which is positive where an item was shown.
        recency: Each item's recent event count, or None.
        propensities: Exposure probabilities for `"ipw"`, or None to estimate them from popularity.
        start: Initial parameters for each tower, or None. NaN selects the default value.
        settings: The hyperparameters.
        device: The device to train on.
        generator: The source of the initial embeddings and of the negative samples.
    """

    def __init__(
        self,
        clicks: sparse.csr_array,
        impressions: sparse.csr_array,
        *,
        recency: np.ndarray | None,
        propensities: np.ndarray | None,
        start: list[TowerWeights] | None,
        settings: DualGCNSettings,
        device: torch.device,
        generator: torch.Generator,
    ) -> None:
        self._clicks = clicks
        self._settings = settings
        self._generator = generator
        logged = to_canonical_csr((clicks + impressions) > 0)
        popularity = np.bincount(logged.indices, minlength=clicks.shape[1])
        if propensities is None:
            propensities = metrics.estimate_propensities(popularity, settings.min_propensity)
        self._graphs = [InteractionGraph(clicks, device)]
        balanced = _balance_click_weights(clicks, settings)
        self._likelihood = Likelihood(balanced, impressions, propensities, settings, device)

        # Only the exposure tower uses popularity and recency, which makes the towers identifiable.
        covariates = torch.tensor(
            _build_covariates(np.diff(clicks.indptr), np.diff(logged.indptr), popularity, recency),
            device=device,
        )
        user_count = clicks.shape[0]
        self._towers = [
            Tower(user_count, covariates[:, :_POPULARITY], settings.dim, settings.layers, generator)
        ]
        self._penalties = [_Penalty(settings.l2, settings.spectral)]
        if settings.variant == "dual":
            exposure_tower = Tower(
                user_count, covariates, settings.exposure_dim, settings.exposure_layers, generator
            )
            self._towers.append(exposure_tower)
            has_impressions = logged.nnz > clicks.nnz
            self._graphs.append(
                InteractionGraph(logged, device) if has_impressions else self._graphs[0]
            )
            self._penalties.append(_Penalty(settings.exposure_l2, settings.exposure_spectral))
        self._initialize_parameters(start or [])
        for tower in self._towers:
            tower.to(device)

    def train(self, step_count: int, validation: sparse.csr_array | None) -> Checkpoint:
        """Run up to `step_count` steps, and return the best checkpoint.

        Args:
            step_count: The length of the learning rate schedule.
            validation: Held-out clicks for early stopping. With None, the last step is returned.

        Raises:
            TrainingError: If training diverges.
        """
        optimizers = [Adam([tower.coefficients for tower in self._towers], beta2=_ADAM_BETA2)]
        for tower, penalty in zip(self._towers, self._penalties, strict=True):
            parameters = [tower.nodes, tower.item_bias]
            optimizers.append(Adam(parameters, weight_decay=penalty.l2, beta2=_ADAM_BETA2))
        best_ndcg = -1.0
        checks_without_improvement = 0
        for step in range(1, step_count + 1):
            self._run_step(optimizers, progress=(step - 1) / step_count)
            is_validation_step = validation is not None and step % VALIDATION_INTERVAL_STEPS == 0
            if step < step_count and not is_validation_step:
                continue
            factors = self._export_factors()
            ndcg = 0.0 if validation is None else self._compute_ndcg(factors, validation)
            if ndcg >= best_ndcg:
                best_ndcg = ndcg
                checks_without_improvement = 0
                weights = [torch_setup.export_weights(tower) for tower in self._towers]
                best = Checkpoint(factors, weights, step)
            else:
                checks_without_improvement += 1
                if checks_without_improvement == self._settings.patience:
                    break
        return best

    @torch.no_grad()
    def _initialize_parameters(self, start: list[TowerWeights]) -> None:
        """Initialise the intercept from the weighted click rate, then apply the weights `start`."""
        clicks = self._clicks
        negative_total = self._settings.negative_weight * np.prod(clicks.shape)
        click_rate = clicks.nnz / (negative_total + clicks.nnz)
        # Of two towers, the first starts at a probability of 1/2, so the last needs twice the rate.
        probability = min(_MAX_INITIAL_PROBABILITY, len(self._towers) * click_rate)
        self._towers[-1].coefficients[_INTERCEPT] = special.logit(probability)
        for tower, weights in zip(self._towers, start, strict=False):
            for name, parameter in tower.named_parameters():
                previous = torch.tensor(weights[name])
                parameter.copy_(torch.where(previous.isnan(), parameter, previous))

    def _run_step(self, optimizers: list[Adam], progress: float) -> None:
        settings = self._settings
        self._accumulate_gradients()
        for optimizer in optimizers:
            optimizer.step(anneal_learning_rate(settings.learning_rate, progress))
        if settings.variant == "dual" and settings.exposure_popularity is not None:
            self._towers[1].coefficients.data[_POPULARITY] = settings.exposure_popularity

    def _accumulate_gradients(self) -> None:
        """Back-propagate the likelihood's gradient and the spectral terms through the towers."""
        tower_vectors = self._compute_vectors()
        outputs = list(tower_vectors)
        gradients = self._likelihood.compute_gradients(
            [vectors.detach() for vectors in tower_vectors], self._generator
        )
        user_count = self._clicks.shape[0]
        rank = self._settings.spectral_rank
        for vectors, penalty in zip(tower_vectors, self._penalties, strict=True):
            if penalty.spectral:
                users = vectors[:user_count, :-BIAS_COLUMN_COUNT]
                items = vectors[user_count:, :-BIAS_COLUMN_COUNT]
                outputs.append(compute_spectral_gap(users, items, rank))
                gradients.append(vectors.new_tensor(penalty.spectral * penalty.l2 * rank))
        torch.autograd.backward(outputs, gradients)

    def _compute_vectors(self) -> list[torch.Tensor]:
        return [
            tower(graph, self._settings.l2_growth)
            for tower, graph in zip(self._towers, self._graphs, strict=True)
        ]

    @torch.no_grad()
    def _export_factors(self) -> list[Factors]:
        tower_vectors = self._compute_vectors()
        torch_setup.require_finite("The dual GCN", *tower_vectors)
        return [
            Factors.from_vectors(vectors.cpu().numpy(), self._clicks) for vectors in tower_vectors
        ]

    def _compute_ndcg(self, factors: list[Factors], validation: sparse.csr_array) -> float:
        """Return the mean NDCG of `factors` on `validation`, excluding the training clicks."""
        users = np.flatnonzero(np.diff(validation.indptr))[:MAX_VALIDATION_USERS]
        lists = []
        for block in split_user_blocks(len(users), validation.shape[1]):
            rows = users[block]
            scores = predict_click_probabilities(factors, rows)
            lists.append(select_top_k(scores, _VALIDATION_LIST_LENGTH, self._clicks[rows]).items)
        return float(metrics.compute_accuracy(np.vstack(lists), validation[users])["ndcg"].mean())


def predict_click_probabilities(factors: list[Factors], user_rows: Any) -> np.ndarray:
    """Return the product of the probabilities of `factors`, of shape (len(user_rows), n_items)."""
    probabilities = [special.expit(tower.users[user_rows] @ tower.items.T) for tower in factors]
    return np.prod(probabilities, axis=0)


def _balance_click_weights(clicks: sparse.csr_array, settings: DualGCNSettings) -> sparse.csr_array:
    """Down-weight `clicks` by user activity and item popularity, with factors whose mean is 1."""
    factors = np.diff(clicks.indptr)[get_entry_rows(clicks)] ** -settings.user_balance
    factors *= np.bincount(clicks.indices)[clicks.indices] ** -settings.item_balance
    return replace_values(clicks, (clicks.data * factors / factors.mean()).astype(np.float32))


def _build_covariates(
    click_counts: np.ndarray,
    activity: np.ndarray,
    popularity: np.ndarray,
    recency: np.ndarray | None,
) -> np.ndarray:
    """Return the covariates, of shape (n_nodes, 5).

    Args:
        click_counts: Each user's number of clicks.
        activity: Each user's number of logged pairs, clicked or not.
        popularity: Each item's number of logged pairs.
        recency: Each item's recent event count, or None.
    """
    covariates = np.zeros((len(activity) + len(popularity), _RECENCY + 1), np.float32)
    users = covariates[: len(activity)]
    items = covariates[len(activity) :]
    users[:, _INTERCEPT] = 1
    users[:, _ACTIVITY] = _compute_log_ratio_to_mean(activity)
    # Without this term, an item's bias would reflect how often its audience clicks on anything.
    users[:, _CLICK_RATE] = _compute_log_ratio_to_mean(click_counts) - users[:, _ACTIVITY]
    items[:, _POPULARITY] = _compute_log_ratio_to_mean(popularity)
    if recency is not None:
        items[:, _RECENCY] = _compute_log_ratio_to_mean(recency)
    return covariates


def _compute_log_ratio_to_mean(counts: np.ndarray) -> np.ndarray:
    return np.log((counts + _COUNT_SMOOTHING) / (counts.mean() + _COUNT_SMOOTHING))
