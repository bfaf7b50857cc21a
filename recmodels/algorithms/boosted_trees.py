"""Gradient-boosted trees, fitted by LightGBM (Ke et al. 2017) and stored as plain arrays."""

import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field
lazy import lightgbm

from nightrec.recmodels.kernels import kernel
from nightrec.recmodels.kernels.simd import (
    LANES,
    broadcast,
    load,
    pad_to_lanes,
    select_where_greater,
    store,
)
from nightrec.schemas import Section

_TREE_DEPTH = 4
_SPLITS_PER_TREE = 2**_TREE_DEPTH - 1
_BASE_PARAMETERS = {
    "objective": "binary",
    "max_depth": _TREE_DEPTH,
    "num_leaves": _SPLITS_PER_TREE + 1,
    "extra_trees": True,  # With a weak penalty, optimal thresholds overfit a few popular items.
    "max_bin": 31,
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
_EXACT_THRESHOLD_PARAMETERS = {"extra_trees": False, "max_bin": 63}
_RANKING_PARAMETERS = {
    "objective": "lambdarank",
    "lambdarank_truncation_level": 8,
    "feature_fraction_bynode": 1.0,
    "extra_trees": False,
    "bin_construct_sample_cnt": 20_000,
}
_GROWTH_PARAMETERS = {
    "objective": "poisson",
    "learning_rate": 0.15,
    "min_data_in_leaf": 60,
    "lambda_l2": 0,
    "max_delta_step": 1,  # A Newton step overshoots where the expected count is near zero.
}
_GROWTH_TREE_COUNT = 100
# Feature ranking needs only an approximate model: few trees, with a high learning rate.
_IMPORTANCE_TREE_COUNT = 60
_IMPORTANCE_LEARNING_RATE = 0.25


class TreeSettings(Section):
    """The hyperparameters of `BoostedTrees`."""

    trees: int = Field(150, ge=1, le=5000)
    """The number of boosted trees."""
    learning_rate: float = Field(0.1, gt=0, le=1)
    """The shrinkage factor of each new tree."""
    leaf_rows: int = Field(100, ge=1)
    """The minimum number of training rows in a leaf."""
    l2: float = Field(5.0, ge=0)
    """The L2 penalty on the value of a leaf."""
    feature_share: float = Field(0.3, gt=0, le=1)
    """The fraction of the features that is sampled for each split."""


@dataclass(frozen=True)
class BoostedTrees:
    """A binary classifier or a ranker, whose trees are padded to complete trees of depth 4.

    Complete trees are evaluated without branches, which is many times faster than LightGBM's
    `predict`. Nodes are in level order: the children of node n are 2n + 1 and 2n + 2.

    Attributes:
        feature: uint32 of shape (n_trees, 15). The feature index of each split.
        threshold: float32 of shape (n_trees, 15). A larger feature value takes the right child.
        value: float32 of shape (n_trees, 16). Each leaf's contribution to the logit.
    """

    feature: np.ndarray
    threshold: np.ndarray
    value: np.ndarray

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray,
        rising: list[bool],
        settings: TreeSettings,
        seed: int,
        threads: int,
        exact: bool = False,
    ) -> Self:
        """Fit the classifier to the features `x` and the binary labels `y`.

        Args:
            x: Features of shape (n_samples, n_features), without NaN.
            y: Binary labels of shape (n_samples,).
            weights: Sample weights of shape (n_samples,).
            rising: For each feature, whether the logit must be non-decreasing in that feature.
            settings: The hyperparameters.
            seed: The random seed.
            threads: The thread budget.
            exact: Whether to search for the best threshold of each split. By default, thresholds
                are drawn at random.
        """
        parameters = _to_lightgbm_parameters(settings)
        parameters["monotone_constraints"] = list(map(int, rising))
        if exact:
            parameters |= _EXACT_THRESHOLD_PARAMETERS
        dataset = lightgbm.Dataset(x, label=y, weight=weights)
        return cls._from_booster(_train_booster(parameters, dataset, settings.trees, seed, threads))

    @classmethod
    def fit_ranker(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        group_sizes: np.ndarray,
        offsets: np.ndarray,
        settings: TreeSettings,
        seed: int,
        threads: int,
    ) -> Self:
        """Fit by LambdaMART, so that `offsets + predict_logits(x)` orders the rows of each group.

        Args:
            x: Features of shape (n_samples, n_features), without NaN.
            y: Binary labels of shape (n_samples,).
            group_sizes: The number of consecutive rows in each group.
            offsets: The initial logits, of shape (n_samples,).
            settings: The hyperparameters.
            seed: The random seed.
            threads: The thread budget.
        """
        parameters = _to_lightgbm_parameters(settings) | _RANKING_PARAMETERS
        # Sampling the features for each tree, rather than each split, saves their histograms.
        parameters["feature_fraction"] = settings.feature_share
        dataset = lightgbm.Dataset(x, label=y, group=group_sizes, init_score=offsets)
        return cls._from_booster(_train_booster(parameters, dataset, settings.trees, seed, threads))

    @classmethod
    def _from_booster(cls, booster: lightgbm.Booster) -> Self:
        tree_dumps = booster.dump_model()["tree_info"]
        trees = [_flatten_tree(tree["tree_structure"]) for tree in tree_dumps]
        splits = [nodes[:_SPLITS_PER_TREE] for nodes in trees]
        leaves = [nodes[_SPLITS_PER_TREE:] for nodes in trees]
        return cls(
            feature=_collect_attribute(splits, "split_feature").astype(np.uint32),
            threshold=_round_down_to_float32(_collect_attribute(splits, "threshold")),
            value=_collect_attribute(leaves, "leaf_value").astype(np.float32),
        )

    def predict_logits(self, x: np.ndarray) -> np.ndarray:
        """Return float32 logits of shape (n_samples,) for `x` of shape (n_samples, n_features)."""
        columns = np.zeros((x.shape[1], pad_to_lanes(len(x)) + LANES), np.float32)
        columns[:, : len(x)] = x.T
        return _sum_leaf_values(columns, self.feature, self.threshold, self.value)[: len(x)]


def compute_feature_gains(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, seed: int, threads: int
) -> np.ndarray:
    """Return the total split gain of each column of `x` in a LightGBM classifier of `y`."""
    parameters = _to_lightgbm_parameters(TreeSettings(learning_rate=_IMPORTANCE_LEARNING_RATE))
    dataset = lightgbm.Dataset(x, label=y, weight=weights)
    booster = _train_booster(parameters, dataset, _IMPORTANCE_TREE_COUNT, seed, threads)
    return booster.feature_importance("gain")


def predict_growth(
    x: np.ndarray,
    actual: np.ndarray,
    expected: np.ndarray,
    x_new: np.ndarray,
    seed: int,
    threads: int,
) -> np.ndarray:
    """Fit a Poisson regression, and predict the ratio of `actual` to `expected` for `x_new`.

    Args:
        x: Training features of shape (n_samples, n_features).
        actual: The observed count of each training row.
        expected: The positive baseline count of each training row. `log(expected)` is the offset.
        x_new: Features of shape (n_new, n_features) to predict for.
        seed: The random seed.
        threads: The thread budget.

    Returns:
        The predicted ratios, of shape (n_new,).
    """
    dataset = lightgbm.Dataset(x, label=actual, init_score=np.log(expected))
    booster = _train_booster(_GROWTH_PARAMETERS, dataset, _GROWTH_TREE_COUNT, seed, threads)
    # Without num_threads, predict resets LightGBM's process-wide thread count to all cores.
    log_ratios = booster.predict(x_new, raw_score=True, num_threads=_limit_threads(threads))
    return np.exp(np.asarray(log_ratios))


def _limit_threads(thread_count: int) -> int:
    """Return LightGBM's `num_threads` under a budget of `thread_count`.

    On macOS, torch and LightGBM each load an OpenMP runtime, and LightGBM's worker threads crash
    in torch's runtime (https://github.com/pytorch/pytorch/issues/191933). One thread starts no
    workers.
    """
    return 1 if sys.platform == "darwin" else thread_count


def _to_lightgbm_parameters(settings: TreeSettings) -> dict[str, Any]:
    return {
        "learning_rate": settings.learning_rate,
        "min_data_in_leaf": settings.leaf_rows,
        "lambda_l2": settings.l2,
        "feature_fraction_bynode": settings.feature_share,
    }


def _train_booster(
    parameters: dict[str, Any], dataset: lightgbm.Dataset, tree_count: int, seed: int, threads: int
) -> lightgbm.Booster:
    run_parameters = {"seed": seed % 2**31, "num_threads": _limit_threads(threads)}
    return lightgbm.train(_BASE_PARAMETERS | parameters | run_parameters, dataset, tree_count)


def _flatten_tree(root: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the nodes under `root` in level order, duplicating leaves to complete the tree."""
    nodes = [root]
    for index in range(_SPLITS_PER_TREE):
        node = nodes[index]
        nodes.append(node.get("left_child", node))
        nodes.append(node.get("right_child", node))
    return nodes


def _collect_attribute(trees: list[list[dict[str, Any]]], key: str) -> np.ndarray:
    """Return `key` of each node in `trees` as a trees x nodes array, with 0 where it is absent."""
    return np.array([[node.get(key, 0.0) for node in nodes] for nodes in trees])


def _round_down_to_float32(thresholds: np.ndarray) -> np.ndarray:
    """Round `thresholds` toward -inf, which preserves every comparison with a float32 feature."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)


@kernel
def _sum_leaf_values(
    columns: np.ndarray, feature: np.ndarray, threshold: np.ndarray, value: np.ndarray
) -> np.ndarray:
    """Evaluate the trees on `columns` (features x padded samples), one sample in each lane.

    Each tree is evaluated from the leaves up: every split selects the value of the left or the
    right child.
    """
    sample_count = columns.shape[1]
    sums = np.empty(sample_count, np.float32)
    node_values = np.empty((2 * _SPLITS_PER_TREE + 1) * LANES, np.float32)
    for first_sample in range(0, sample_count, LANES):
        total = broadcast(0.0)
        for tree in range(len(feature)):
            for node in range(_SPLITS_PER_TREE - 1, -1, -1):
                left_child = 2 * node + 1
                x = load(columns, feature[tree, node] * sample_count + first_sample)
                if left_child < _SPLITS_PER_TREE:
                    left = load(node_values, left_child * LANES)
                    right = load(node_values, (left_child + 1) * LANES)
                else:
                    left = broadcast(value[tree, left_child - _SPLITS_PER_TREE])
                    right = broadcast(value[tree, left_child + 1 - _SPLITS_PER_TREE])
                selected = select_where_greater(x, threshold[tree, node], right, left)
                store(node_values, node * LANES, selected)
            total += load(node_values, 0)
        store(sums, first_sample, total)
    return sums
