"""Speed of SLIM, top-k selection and evaluation against irspack and implicit, on two threads.

python -m benchmarks.slim [fits] [lists]
"""

import sys
from functools import partial

import numpy as np
from scipy import sparse

from benchmarks import data
from benchmarks.timing import measure_process, time_call
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import SLIM, Compute
from nightrec.recmodels.algorithms.dual_gcn.factors import Factors
from nightrec.recmodels.data import metrics
from nightrec.recmodels.kernels.arrays import (
    get_entry_rows,
    multiply_to_dense,
    replace_values,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.compute import split_into_slices
from nightrec.recmodels.kernels.top_k import select_top_k, split_user_blocks

TWO_THREADS = Compute(2)
K = 20
MAX_OBJECTIVE_GAP = 1e-4


def compute_objective(x, weights, l1, l2):
    weights = sparse.csr_array(weights)
    squared_error = 0.0
    for rows in split_into_slices(x.shape[0], 1000):
        residual = x[rows].toarray() - (x[rows] @ weights).toarray()
        squared_error += np.square(residual, dtype=float).sum()
    values = weights.data.astype(float)
    return squared_error / 2 + l1 * np.abs(values).sum() + l2 / 2 * values @ values


def select_entries(x, is_selected):
    return to_canonical_csr(replace_values(x, x.data * is_selected))


def remove_last_day(x):
    """Return `x` without 25% of the entries of 4 in 365 users, which simulates one day's data."""
    is_active = np.random.default_rng(0).random(x.shape[0]) < 4 / 365
    is_new = is_active[get_entry_rows(x)] & (np.random.default_rng(1).random(x.nnz) < 0.25)
    return select_entries(x, ~is_new)


def measure_fit(name, x, l1, l2, repeats):
    """Return a table row with the times of irspack, of a cold start and of a warm start."""
    from irspack.utils._util_cpp import slim_weight_positive_only

    def fit_nightrec(x, start=None):
        return SLIM(l1=l1, l2=l2, compute=TWO_THREADS).fit(x, start=start).weights

    def fit_irspack():
        options = {"n_threads": 2, "n_iter": 100, "tol": 1e-4, "top_k": -1}
        return slim_weight_positive_only(sparse.csr_matrix(x), l2_coeff=l2, l1_coeff=l1, **options)

    peer_seconds, peer_weights = time_call(fit_irspack, repeats)
    previous_weights = fit_nightrec(remove_last_day(x))
    cold_seconds, cold_weights = time_call(lambda: fit_nightrec(x), repeats)
    warm_seconds, warm_weights = time_call(lambda: fit_nightrec(x, previous_weights), repeats)
    objective = max(
        compute_objective(x, weights, l1, l2) for weights in (cold_weights, warm_weights)
    )
    gap = objective / compute_objective(x, peer_weights, l1, l2) - 1
    assert gap < MAX_OBJECTIVE_GAP, "A time counts only at the peer's objective."
    return {
        "Data": name,
        "l1, l2": f"{l1}, {l2}",
        "irspack s": peer_seconds,
        "ours s": cold_seconds,
        "Ratio": peer_seconds / cold_seconds,
        "Warm s": warm_seconds,
        "Warm ratio": cold_seconds / warm_seconds,
        "Objective gap": f"{gap:.0e}",
    }


def generate_lists(seen, score_rows):
    def select_block(rows):
        return select_top_k(score_rows(rows), K, seen[rows]).items

    return np.vstack(TWO_THREADS.map(select_block, split_user_blocks(*seen.shape)))


def measure_lists(name, x, l1, l2):
    """Yield timing rows for top-k selection and evaluation, with equal weights and factors."""
    import implicit
    from irspack.recommenders.base import BaseSimilarityRecommender
    from threadpoolctl import threadpool_limits

    is_test = np.random.default_rng(0).random(x.nnz) < 0.2
    train = select_entries(x, ~is_test)
    test = select_entries(x, is_test)
    train_matrix = sparse.csr_matrix(train)
    weights = SLIM(l1=l1, l2=l2, max_weights=300, compute=TWO_THREADS).fit(train).weights.tocsr()
    knn = implicit.nearest_neighbours.ItemItemRecommender(num_threads=2)
    knn.similarity = sparse.csr_matrix(weights, dtype=float)
    knn.scorer = implicit.nearest_neighbours.NearestNeighboursScorer(knn.similarity)
    with threadpool_limits(1, "blas"):
        als = implicit.cpu.als.AlternatingLeastSquares(
            64, iterations=3, num_threads=2, random_state=0
        )
        als.fit(train_matrix, show_progress=False)
    factors = Factors(als.user_factors, als.item_factors, None, None)

    class WeightsRecommender(BaseSimilarityRecommender):
        def _learn(self):
            self._W = sparse.csr_matrix(weights)

    class FactorsRecommender(WeightsRecommender):
        def get_score_block(self, begin, end):
            return factors.users[begin:end] @ factors.items.T

    cases = {
        "weights": (
            lambda rows: multiply_to_dense(train[rows], weights),
            WeightsRecommender(train_matrix).learn(),
            knn,
            train_matrix.astype(float),
        ),
        "factors": (
            lambda rows: factors.compute_logits(factors.users[rows]),
            FactorsRecommender(train_matrix),
            als,
            train_matrix,
        ),
    }
    for model_type, models in cases.items():
        for job, functions in build_jobs(train, test, *models).items():
            seconds, irspack_seconds, implicit_seconds = (
                time_call(function, 2)[0] for function in functions
            )
            yield {
                "Data": name,
                "Job": f"{job} from {model_type}",
                "irspack s": irspack_seconds,
                "implicit s": implicit_seconds,
                "ours s": seconds,
                "Ratio": min(irspack_seconds, implicit_seconds) / seconds,
            }


def build_jobs(train, test, score_rows, irspack_model, implicit_model, implicit_train):
    """Return, for each job, its implementations in nightrec, irspack and implicit."""
    from implicit.evaluation import ranking_metrics_at_k
    from irspack import Evaluator
    from irspack.utils._util_cpp import retrieve_recommend_from_score_f32

    user_count = train.shape[0]
    test_users = np.flatnonzero(np.diff(test.indptr))

    def generate_irspack_lists():
        lists = []
        for rows in split_into_slices(user_count, 512):
            scores = irspack_model.get_score_remove_seen_block(rows.start, rows.stop)
            scores = scores.astype(np.float32, copy=False)
            lists.append(retrieve_recommend_from_score_f32(scores, [], K, 2))
        return lists

    def generate_implicit_lists():
        return implicit_model.recommend(np.arange(user_count), implicit_train, K)

    def evaluate_nightrec():
        lists = generate_lists(train[test_users], lambda rows: score_rows(test_users[rows]))
        return metrics.compute_accuracy(lists, test[test_users])["ndcg"].mean()

    def evaluate_irspack():
        evaluator = Evaluator(sparse.csr_matrix(test), cutoff=K, n_threads=2)
        return evaluator.get_score(irspack_model)["ndcg"]

    def evaluate_implicit():
        test_matrix = sparse.csr_matrix(test)
        return ranking_metrics_at_k(
            implicit_model, implicit_train, test_matrix, K, show_progress=False, num_threads=2
        )

    assert abs(evaluate_nightrec() - evaluate_irspack()) < 1e-3
    generate_nightrec_lists = partial(generate_lists, train, score_rows)
    return {
        "lists": (generate_nightrec_lists, generate_irspack_lists, generate_implicit_lists),
        "evaluation": (evaluate_nightrec, evaluate_irspack, evaluate_implicit),
    }


def fit_gowalla():
    SLIM(l1=0.1, l2=150, compute=TWO_THREADS).fit(data.load_gowalla())


def benchmark_fits():
    program = "from benchmarks.slim import fit_gowalla; fit_gowalla()"
    print(
        f"Peak memory on Gowalla: {measure_process(sys.executable, '-c', program).peak_gb:.2f} GB"
    )
    retail = data.load_online_retail()
    movielens = data.build_pairs_matrix(data.load_movielens(), "userId", "movieId")
    penalties = ((2, 2), (1, 100), (0.1, 500))
    rows = [measure_fit("Online Retail", retail, l1, l2, repeats=3) for l1, l2 in penalties]
    rows.append(measure_fit("ml-latest-small", movielens, 1, 100, repeats=1))
    rows.append(measure_fit("Gowalla", data.load_gowalla(), 0.1, 150, repeats=1))
    print_table(rows)


def benchmark_lists():
    rows = list(measure_lists("Online Retail", data.load_online_retail(), 1, 100))
    rows += measure_lists("Gowalla", data.load_gowalla(), 0.1, 150)
    print_table(rows)


if __name__ == "__main__":
    parts = {"fits": benchmark_fits, "lists": benchmark_lists}
    for part in sys.argv[1:] or parts:
        parts[part]()
