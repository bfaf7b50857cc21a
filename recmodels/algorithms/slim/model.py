"""The SLIM estimator."""

from typing import Any, Self

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.slim.problem import SlimProblem
from nightrec.recmodels.algorithms.slim.settings import SlimSettings
from nightrec.recmodels.kernels import Compute, CsrArrays, get_entry_rows, to_canonical_csr
from nightrec.schemas import ConfigError


class SLIM:
    """A sparse linear item-item model: an elastic-net regression of each item on the others.

    For each column `x_j` of the users x items matrix `x`, the fit minimises

        1/2 |x_j - x w|^2 + l1 |w|_1 + l2/2 |w|^2,  subject to w_j = 0,

    and stores `w` as column j of `weights`. The scores of all users are then `x @ weights`. The
    loss is a sum over users, not a mean. The result does not depend on the thread count.

    By default, the cheaper of two exact coordinate descent solvers is used. The working-set solver
    suits sparse solutions and builds a dense Gram matrix, which must fit in 2 GiB. The residual
    solver suits dense solutions and large catalogues, and needs about 128 bytes per user and per
    item in each thread. With `neighbours`, each item is regressed only on its nearest neighbours,
    which is approximate, and time and memory grow with the number of events instead of the square
    of the catalogue. `neighbours` is ignored with `positive=False`, with `past_only=True`, or if
    `x` has a negative value.

    Args:
        compute: The thread budget. By default, all available cores.
        **settings: The fields of `SlimSettings`: `l1`, `l2`, `positive`, `past_only`,
            `neighbours`, `max_weights`, `tolerance` and `max_sweeps`.

    Attributes:
        weights: Set by `fit`. A float32 matrix of shape (n_items, n_items) with a zero diagonal.
            `weights[i, j]` is the contribution of history item i to the score of item j.
        settings: The validated hyperparameters.
        compute: The thread budget.

    Raises:
        pydantic.ValidationError: If a setting is unknown or out of range.

    References:
        Ning and Karypis, "SLIM: Sparse Linear Methods for Top-N Recommender Systems", ICDM 2011.

    Examples:
        >>> model = SLIM(l1=2, l2=2).fit(x)
        >>> scores = x @ model.weights
    """

    weights: sparse.csc_array

    def __init__(self, *, compute: Compute | None = None, **settings: Any) -> None:
        self.settings = SlimSettings(**settings)
        self.compute = compute or Compute()

    def fit(self, x: Any, *, start: Any = None, times: Any = None, targets: Any = None) -> Self:
        """Fit the item-item `weights` to the interaction matrix `x`.

        Args:
            x: Interaction strengths, as a sparse or dense matrix of shape (n_users, n_items).
            start: Initial weights of shape (n_items, n_items), such as an earlier fit's for the
                same columns. A warm start speeds up the exact solvers without changing the optimum.
            times: A matrix of the shape of `x` with the time of each user's first interaction with
                each item, in any unit. Required if and only if `past_only` is set.
            targets: A boolean mask of shape (n_items,) of the columns to fit. The other columns of
                `weights` are empty. By default, all columns are fitted.

        Returns:
            The fitted model.

        Raises:
            ConfigError: If `x` is a data frame, `start` has the wrong shape or a non-finite value,
                or `past_only` is set without `times` or vice versa.
            DataError: If `x` contains NaN or infinity.
        """
        x = to_canonical_csr(x)
        item_count = x.shape[1]
        start = self._validate_start(start, item_count)
        if self.settings.past_only and times is None:
            raise ConfigError("past_only=True requires times.", hint="Call fit(x, times=...).")
        if times is not None and not self.settings.past_only:
            raise ConfigError(
                "times is given, but past_only=False.", hint="Set past_only=True, or omit times."
            )
        entry_times = None
        if times is not None and x.nnz:
            entry_times = sparse.csr_array(times)[get_entry_rows(x), x.indices]
        is_target = np.ones(item_count, bool) if targets is None else np.asarray(targets, bool)
        problem = SlimProblem(x, self.settings, CsrArrays.from_matrix(start), entry_times)
        self.weights = problem.solve(is_target, self.compute)
        return self

    def _validate_start(self, start: Any, item_count: int) -> sparse.csc_array:
        """Validate `start` and return a CSC matrix, clipped at zero if `positive` is set."""
        shape = (item_count, item_count)
        if start is None:
            return sparse.csc_array(shape)
        if start.shape != shape:
            raise ConfigError(
                f"start must have shape (n_items, n_items) = {shape}: got {start.shape}."
            )
        start = sparse.csc_array(start)
        if not np.isfinite(start.data).all():
            raise ConfigError("start contains NaN or infinity.", hint="Fit without start.")
        if self.settings.positive and start.data.min(initial=0) < 0:
            return start.maximum(0)
        return start
