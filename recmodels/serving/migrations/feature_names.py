"""Migration of the feature names that the rankers of 0.2.0 stored."""

from collections.abc import Iterable, Mapping
from typing import Any

_NEW_FEATURE_NAMES = {
    "trend_0": "popularity_6h",
    "trend_1": "popularity_1d",
    "trend_2": "popularity_3d",
    "trend_3": "popularity_7d",
    "trend_4": "popularity_30d",
    "trend_5": "popularity_120d",
    "rise_0": "growth_6h_over_1d",
    "rise_1": "growth_1d_over_3d",
    "rise_2": "growth_3d_over_7d",
    "rise_3": "growth_7d_over_30d",
    "rise_4": "growth_30d_over_120d",
    "lift": "trend_lift",
    "steady_use": "median_weekly_popularity",
    "peak_use": "peak_weekly_popularity",
    "passed_by": "popularity_while_user_active",
    "since_last_visit": "popularity_since_last_visit",
    "user_items": "user_history_length",
    "user_idle": "user_days_inactive",
    "user_mainstream": "user_popularity_bias",
    "user_follows_trends": "user_trend_bias",
    "user_waits": "user_adoption_delay",
    "own_0": "visits_with_item_7d",
    "own_1": "visits_with_item_30d",
    "own_2": "visits_with_item_120d",
    "own_3": "visits_with_item_480d",
    "own_to_best": "visits_relative_to_top_item",
    "share_since_first": "share_of_visits_since_first_use",
    "days_since_used": "days_since_last_use",
    "visits_since_used": "visits_since_last_use",
    "usual_gap": "mean_repeat_interval",
    "overdue": "repeat_intervals_elapsed",
    "item_returned_to": "item_repeat_user_rate",
    "neighbours": "item_similarity",
    "recent_neighbours": "recent_item_similarity",
    "rating": "predicted_rating",
    "title_match": "title_similarity",
    "recent_title_match": "recent_title_similarity",
}


def get_new_feature_names(member_names: Iterable[str]) -> dict[str, str]:
    """Map each renamed feature of 0.2.0 and of `member_names` to its current name."""
    default_names = {f"{name}_to_best": f"{name}_gap_to_best" for name in member_names}
    return default_names | _NEW_FEATURE_NAMES


def rename_features(tree: Any, new_names: Mapping[str, str]) -> Any:
    """Return a copy of `tree`, a decoded field of a ranker, with `new_names` applied.

    Every string and dict key is looked up, so the rankers of plugins are migrated too. Arrays and
    series, which hold the values of attributes, are unchanged.
    """
    if isinstance(tree, str):
        return new_names.get(tree, tree)
    if isinstance(tree, dict):
        return {
            new_names.get(key, key): rename_features(value, new_names)
            for key, value in tree.items()
        }
    if isinstance(tree, list):
        return [rename_features(value, new_names) for value in tree]
    return tree
