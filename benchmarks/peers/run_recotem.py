"""Recotem's recipe and Optuna search, on the history length that validates best.

A recipe has no setting for the history length, so each length gets a source file of its own.
"""

import json
import time
from itertools import batched, product

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from recotem.recipe import load_recipe
from recotem.training import run_training
from scipy import sparse

from benchmarks.peers.protocol import LIST_LENGTH, USERS_PER_BLOCK, load_task, select_top_items

HISTORY_WINDOW_COUNTS = (0.5, 2, 6)  # Tried in addition to the complete history.
MAX_HELDOUT_RATIO = 0.25
MAX_EASE_ITEM_COUNT = 6000
FINAL_FIT_BUDGET_FRACTION = 0.1
# Recotem's split holds out users with no history too, which favours popularity. The two families
# therefore have separate recipes, and are compared on the validation window's known users.
SCREENING_TRIALS = {"popularity": {"TopPop": 1}, "personalized": {"CosineKNN": 4, "RP3beta": 4}}
# Recotem runs the trials in this order, so a timeout drops those of iALS, the slowest, first.
SEARCH_TRIALS = {"CosineKNN": 11, "RP3beta": 11, "DenseSLIM": 6, "IALS": 12}
SEARCH_TRIALS_WITHOUT_EASE = {"CosineKNN": 13, "RP3beta": 13, "IALS": 14}


def train_recipe(directory, split, history_days, trial_counts, timeout_seconds=None):
    """Search, then refit on the last `history_days`. Return the model and the `TrainResult`."""
    events = split.select_recent_events(history_days)
    pq.write_table(events, directory / "source.parquet")
    window_ratio = len(split.select_recent_events(split.window_days)) / len(events)
    recipe = {
        "name": "peer",
        "source": {"type": "parquet", "path": str(directory / "source.parquet")},
        "schema": {"user_column": "user_id", "item_column": "item_id", "time_column": "time"},
        # With keep_last, a repeated pair would be held out as a new item.
        "cleansing": {"dedup": "keep_last" if split.repeats else "keep_first"},
        "training": {
            "algorithms": list(trial_counts),
            "per_algorithm_trials": trial_counts,
            "n_trials": sum(trial_counts.values()),
            "timeout_seconds": timeout_seconds,
            "metric": "ndcg",
            "cutoff": LIST_LENGTH,
            "split": {
                "scheme": "time_global",
                "heldout_ratio": min(window_ratio, MAX_HELDOUT_RATIO),
            },
        },
        "output": {"path": str(directory / "peer.recotem")},
    }
    (directory / "recipe.yaml").write_text(json.dumps(recipe))
    models = []

    def retain_model(model, header, key_ring, path, *, versioning):
        models.append(model)
        return path

    result = run_training(
        load_recipe(directory / "recipe.yaml"),
        write_artifact_fn=retain_model,
        quiet=True,
        dev_allow_unsigned=True,
    )
    return models[0], result


def generate_lists(model, split):
    """Return the lists of the model's known users, filtered by their complete histories."""
    user_indices = {user: index for index, user in enumerate(model.user_ids)}
    item_indices = {item: index for index, item in enumerate(model.item_ids)}
    known_users = [user for user in split.users if user in user_indices]
    lists = {}
    for users in batched(known_users, USERS_PER_BLOCK, strict=False):
        scores = model.recommender.get_score(np.array([user_indices[user] for user in users]))
        scores = scores.toarray() if sparse.issparse(scores) else np.array(scores)
        scores[scores == 0] = -np.inf  # An item with no neighbour in the history is unranked.
        lists |= select_top_items(split, users, scores, item_indices)
    return lists


def main():
    task = load_task()
    history_lengths = [count * task.final.window_days for count in HISTORY_WINDOW_COUNTS]
    ndcg_by_setting = {}
    for family, days in product(SCREENING_TRIALS, (*history_lengths, None)):
        model, _ = train_recipe(task.directory, task.validation, days, SCREENING_TRIALS[family])
        lists = generate_lists(model, task.validation)
        ndcg_by_setting[family, days] = task.score_validation_lists(lists)
    family, history_days = max(ndcg_by_setting, key=ndcg_by_setting.get)

    item_count = pc.count_distinct(task.final.select_recent_events(history_days)["item_id"]).as_py()
    trials = SEARCH_TRIALS if item_count <= MAX_EASE_ITEM_COUNT else SEARCH_TRIALS_WITHOUT_EASE
    if family == "popularity":
        trials = {"TopPop": 1} | trials
    search_seconds = task.budget_seconds * (1 - FINAL_FIT_BUDGET_FRACTION) - time.process_time()
    model, result = train_recipe(
        task.directory, task.final, history_days, trials, max(1, round(search_seconds))
    )
    details = {
        "history_days": history_days,
        "screening_ndcg": [[*setting, ndcg] for setting, ndcg in ndcg_by_setting.items()],
        "algorithms": list(trials),
        "completed_trial_count": result.trials,
        "model": result.best_class,
        "parameters": result.best_params,
    }
    task.write_result("recotem", generate_lists(model, task.final), details)


if __name__ == "__main__":
    main()
