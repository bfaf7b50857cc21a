"""Ranker features from impressions: what the user was shown, and each item's click rate."""

from typing import Self, override

import numpy as np

from nightrec.recmodels.data import Fold
from nightrec.recmodels.data.user_batch import SHOWN
from nightrec.recmodels.kernels import gather_entries
from nightrec.recmodels.members import Context, Feature, FeatureMember, Pairs, Request
from nightrec.recmodels.members.history import sum_decayed_events
from nightrec.recmodels.members.values import format_period
from nightrec.schemas import ModelConfig, Section

_HALF_LIVES = (1.0, 7.0)  # In days at time scale 1.
_PRIOR_TRIAL_COUNT = 5.0  # A click rate is smoothed with this many events at the global rate.
_LOG_SHARE_OFFSET = 1e-6  # Keeps the logarithm of a zero fraction finite.


class ImpressionsMember(FeatureMember):
    """Computes features from the event types in `events.impressions`.

    Attributes:
        item_features: By feature name, float32 values of shape (items,).
    """

    item_features: dict[str, np.ndarray]

    name = "impressions"
    about = "What the user has already been shown, and how often each item is chosen when shown."
    automatic = True

    @classmethod
    @override
    def is_applicable(cls, config: ModelConfig) -> bool:
        return bool(config.events.impressions)

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        users = fold.users
        is_click = users.strength > 0
        is_trial = is_click | ((users.flags & SHOWN) > 0)
        ages = ((users.cutoff_day - users.time) / fold.time_scale).astype(np.float32)
        features = {}
        for half_life in _HALF_LIVES:
            weights = np.exp2(-ages / half_life)
            clicks = np.bincount(users.item, weights * is_click, users.n_items)
            trials = np.bincount(users.item, weights * is_trial, users.n_items)
            global_rate = (clicks.sum() + 0.5) / (trials.sum() + 1)
            rates = (clicks + _PRIOR_TRIAL_COUNT * global_rate) / (trials + _PRIOR_TRIAL_COUNT)
            shares = trials / (trials.sum() + 1)
            period = format_period(half_life)
            features[f"click_rate_{period}"] = np.log(rates / global_rate)
            features[f"impression_share_{period}"] = np.log(shares + _LOG_SHARE_OFFSET)
        return cls({name: values.astype(np.float32) for name, values in features.items()})

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        users = request.users
        is_impression = (users.flags & SHOWN) > 0
        features = [
            Feature(name, values[pairs.items]) for name, values in self.item_features.items()
        ]
        half_lives = {
            "pair_impressions": None,
            "recent_pair_impressions": request.fold.scale_half_life(_HALF_LIVES[0]),
        }
        for name, half_life in half_lives.items():
            counts = sum_decayed_events(users, half_life, is_impression)
            features.append(Feature(name, gather_entries(counts, *pairs)))
        return features
