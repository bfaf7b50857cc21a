"""Graph Bayesian optimisation as an Optuna sampler."""

import zlib
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy import stats
from threadpoolctl import ThreadpoolController

from nightrec.recmodels.algorithms.graph_bo.gaussian_process import GaussianProcess
from nightrec.recmodels.algorithms.graph_bo.space import Axis

# The Gaussian process, whose cost is cubic, is fitted on at most this many finished trials.
_MAX_FITTED_TRIALS = 200
# A failed trial's imputed loss is the maximum finite loss plus this fraction of the loss range.
_FAILURE_MARGIN = 0.1

# The local search for the maximum of the expected improvement.
_RANDOM_CANDIDATE_COUNT = 200
_STARTS_PER_SOURCE = 3  # From the best trials, and as many from the random candidates.
_MOVES_PER_START = 20
_MEAN_AXES_PER_MOVE = 1.5
_STEP_SCALES = (0.3, 0.2, 0.1, 0.1, 0.05, 0.03, 0.02, 0.01)  # For continuous axes, by round.
_REPEAT_PENALTY = 1e7  # Subtracted from the log expected improvement of a point already tried.

# Replaces NaN where an inactive coordinate must compare equal to another.
_INACTIVE = -1
# Tie-breaking penalties, which favour a parent axis that has few values and is always active.
_PENALTY_PER_PARENT_VALUE = 0.01
_INACTIVE_PARENT_PENALTY = 0.05
_MAX_CONDITION_DEPTH = 2  # A parent may itself be conditional.

type _SearchSpace = dict[str, BaseDistribution]


class GraphBOSampler(BaseSampler):
    """An Optuna sampler that runs Bayesian optimisation on a graph of hyperparameter values.

    The surrogate is a Gaussian process. A discrete hyperparameter has a diffusion kernel on a path
    graph if its values are ordered, and on a complete graph if not. A continuous hyperparameter, or
    a range of more than 32 steps, has a Matérn 5/2 kernel. The sampler maximises expected
    improvement by local moves along the graph.

    The sampler supports conditional hyperparameters and parallel workers, and counts failed and
    pruned trials as slightly worse than the worst completed trial. A suggestion depends only on the
    seed, the trial's number and the study's trial history, so a resumed study continues as if
    uninterrupted.

    The study must have one objective. The surrogate uses at most 200 finished trials: the best 100
    and a random sample of the remaining trials.

    Args:
        seed: The random seed. With None, a seed is drawn from the operating system.
        n_startup_trials: The number of trials that are sampled from a Latin hypercube before the
            surrogate is used. That sampling also continues until two objective values differ.

    Attributes:
        seed: The 32-bit seed that is derived from the argument.
        n_startup_trials: The number of start-up trials.

    References:
        Oh et al., "Combinatorial Bayesian Optimization using the Graph Cartesian Product",
        NeurIPS 2019.

    Examples:
        >>> study = optuna.create_study(sampler=GraphBOSampler(seed=0))
        >>> study.optimize(objective, n_trials=30)
    """

    def __init__(self, seed: int | None = None, n_startup_trials: int = 6) -> None:
        self.seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self.n_startup_trials = n_startup_trials
        self._blas = ThreadpoolController().select(user_api="blas")

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> _SearchSpace:
        """Return the latest distribution of each non-constant hyperparameter in `study`.

        Raises:
            ValueError: If the study has more than one objective.
        """
        if len(study.directions) > 1:
            raise ValueError(
                f"GraphBOSampler takes one objective, but the study has {len(study.directions)}. "
                "Combine them into one value."
            )
        space: _SearchSpace = {}
        for past_trial in study.get_trials(deepcopy=False):
            space.update(past_trial.distributions)
        return {name: space[name] for name in sorted(space) if not space[name].single()}

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: _SearchSpace
    ) -> dict[str, Any]:
        """Maximise expected improvement over `search_space`, or return `{}` during start-up."""
        others = [
            other
            for other in study.get_trials(deepcopy=False)
            if other.params and other.number != trial.number
        ]
        finished = [other for other in others if other.state.is_finished()]
        running = [other for other in others if other.state == TrialState.RUNNING]
        losses = np.array([_get_loss(other, study.direction) for other in finished])
        distinct_loss_count = len(set(losses[losses < np.inf]))
        if len(finished) < self.n_startup_trials or distinct_loss_count < 2 or not search_space:
            return {}

        rng = np.random.default_rng([self.seed, trial.number])
        selected = _select_trials(losses, rng)
        losses = losses[selected]
        axes = [Axis(name, distribution) for name, distribution in search_space.items()]
        points = _encode_trials(axes, [*(finished[index] for index in selected), *running])
        is_complete = np.append(losses < np.inf, np.zeros(len(running), bool))
        conditions = _Conditions(axes, points[is_complete])
        # An incomplete trial may lack a hyperparameter only because it had not reached it yet.
        imputed = _fill_missing_coordinates(axes, points[~is_complete], rng)
        points[~is_complete] = conditions.mask_inactive(imputed)

        with self._blas.limit(limits=1):  # The matrices are too small for threads to help.
            process = GaussianProcess(axes, points[: len(selected)], _normalize_losses(losses))
            if running:
                process.add_pending_points(points[len(selected) :])
            best_point = _maximize_acquisition(process, conditions, rng)
        return {
            axis.name: axis.decode_coordinate(coordinate)
            for axis, coordinate in zip(axes, best_point, strict=True)
            if not np.isnan(coordinate)
        }

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        """Sample `param_name`, so that each `n_startup_trials` trials form a Latin hypercube."""
        stratum_count = max(self.n_startup_trials, 1)
        hypercube_index, sample_index = divmod(trial.number, stratum_count)
        rng = np.random.default_rng([self.seed, zlib.crc32(param_name.encode()), hypercube_index])
        quantiles = (rng.permutation(stratum_count) + rng.random(stratum_count)) / stratum_count
        axis = Axis(param_name, param_distribution)
        return axis.decode_coordinate(axis.convert_quantiles(quantiles)[sample_index])


class _Conditions:
    """Predicts which hyperparameters are active at a point, from the completed trials.

    Optuna does not expose conditions. For each axis that was inactive in some trial, the parent is
    inferred as the discrete axis whose value best predicts the inactivity.
    """

    def __init__(self, axes: list[Axis], points: np.ndarray) -> None:
        self._points = np.nan_to_num(points, nan=_INACTIVE)
        self._is_inactive = np.isnan(points)
        self._parents: dict[int, int] = {}
        discrete_axes = [index for index, axis in enumerate(axes) if axis.values]
        for child in np.flatnonzero(self._is_inactive.any(axis=0)).tolist():
            candidates = [index for index in discrete_axes if index != child]
            if candidates:
                costs = [self._compute_parent_cost(parent, child) for parent in candidates]
                self._parents[child] = candidates[costs.index(min(costs))]

    def mask_inactive(self, points: np.ndarray) -> np.ndarray:
        """Return a copy of `points` with NaN for each coordinate that its parent deactivates."""
        points = points.copy()
        for _ in range(_MAX_CONDITION_DEPTH):
            for child, parent in self._parents.items():
                observed = self._points[:, parent]
                deactivating = np.setdiff1d(observed, observed[~self._is_inactive[:, child]])
                parent_values = np.nan_to_num(points[:, parent], nan=_INACTIVE)
                points[np.isin(parent_values, deactivating), child] = np.nan
        return points

    def _compute_parent_cost(self, parent: int, child: int) -> float:
        """Count the trials in which the value of `parent` mispredicts whether `child` is active."""
        parent_values = self._points[:, parent]
        costs = []
        for value in set(parent_values):
            is_inactive = self._is_inactive[parent_values == value, child]
            cost = min(is_inactive.sum(), (~is_inactive).sum()) + _PENALTY_PER_PARENT_VALUE
            if value < 0:
                cost += _INACTIVE_PARENT_PENALTY
            costs.append(cost)
        return sum(costs)


def _get_loss(trial: FrozenTrial, direction: StudyDirection) -> float:
    """Return the loss of a finished `trial`, or infinity for a failed or pruned trial."""
    if trial.state != TrialState.COMPLETE:
        return np.inf
    return trial.values[0] if direction == StudyDirection.MINIMIZE else -trial.values[0]


def _select_trials(losses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return up to `_MAX_FITTED_TRIALS` indices of `losses`: half the lowest, and half random."""
    order = np.argsort(losses, kind="stable")
    half = _MAX_FITTED_TRIALS // 2
    return np.append(order[:half], rng.permutation(order[half:])[:half])


def _encode_trials(axes: list[Axis], trials: list[FrozenTrial]) -> np.ndarray:
    """Encode `trials` on `axes`, with NaN where a trial lacks an axis's distribution."""
    points = np.full((len(trials), len(axes)), np.nan)
    for row, trial in enumerate(trials):
        for column, axis in enumerate(axes):
            if trial.distributions.get(axis.name) == axis.distribution:
                points[row, column] = axis.encode_value(trial.params[axis.name])
    return points


def _fill_missing_coordinates(
    axes: list[Axis], points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return `points` with each NaN replaced by a uniformly random coordinate."""
    samples = np.column_stack([axis.convert_quantiles(rng.random(len(points))) for axis in axes])
    return np.where(np.isnan(points), samples, points)


def _normalize_losses(losses: np.ndarray) -> np.ndarray:
    """Return the z-scores of `losses`, log-compressed above the median to limit outliers."""
    finite = losses[np.isfinite(losses)]
    losses = np.clip(losses, finite.min(), finite.max() + _FAILURE_MARGIN * np.ptp(finite))
    median = np.median(losses)
    scale = (median - losses.min()) or np.ptp(losses) or 1.0
    relative = (losses - median) / scale
    compressed = np.where(relative > 0, np.log1p(np.abs(relative)), relative)
    return np.nan_to_num(stats.zscore(compressed))


def _maximize_acquisition(
    process: GaussianProcess, conditions: _Conditions, rng: np.random.Generator
) -> np.ndarray:
    """Maximise expected improvement by hill climbing from the best trials and random points."""
    axes = process.axes
    tried_points = {point.tobytes() for point in process.points}

    def compute_acquisition(points: np.ndarray) -> np.ndarray:
        points = conditions.mask_inactive(points)
        values = process.compute_log_expected_improvement(points)
        values[[point.tobytes() in tried_points for point in points]] -= _REPEAT_PENALTY
        return values

    unset_points = np.full((_RANDOM_CANDIDATE_COUNT, len(axes)), np.nan)
    random_points = _fill_missing_coordinates(axes, unset_points, rng)
    best_trials = process.points[np.argsort(process.fitted_losses)[:_STARTS_PER_SOURCE]]
    trial_starts = _fill_missing_coordinates(axes, best_trials, rng)
    best_random = np.argsort(-compute_acquisition(random_points))[:_STARTS_PER_SOURCE]
    current = np.vstack([trial_starts, random_points[best_random]])
    for scale in _STEP_SCALES:
        moves = np.repeat(current, _MOVES_PER_START, axis=0)
        for column, axis in enumerate(axes):
            is_changed = rng.random(len(moves)) < _MEAN_AXES_PER_MOVE / len(axes)
            is_changed[::_MOVES_PER_START] = False  # Each start remains one of its own candidates.
            moves[is_changed, column] = axis.sample_neighbours(
                moves[is_changed, column], scale, rng
            )
        values = compute_acquisition(moves).reshape(len(current), _MOVES_PER_START)
        current = moves[np.arange(len(current)) * _MOVES_PER_START + values.argmax(axis=1)]
    return current[values.max(axis=1).argmax()]
