"""The rating stack member, which supplies each candidate's predicted rating as a feature."""

from typing import Self, override

import numpy as np
from pydantic import Field, PositiveInt

from nightrec.recmodels.algorithms.rating_stack.settings import RatingStackSettings
from nightrec.recmodels.algorithms.rating_stack.trained import TrainedRatings, extend_to_all_users
from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import get_entry_rows
from nightrec.recmodels.members import (
    Context,
    Feature,
    FeatureMember,
    MemberExplanation,
    Pairs,
    Request,
    Size,
)
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.schemas import Metrics, TooLittleDataError
lazy from nightrec.recmodels.algorithms.rating_stack.model import RatingStack

_MIN_RATINGS = 100


class NightlyRatingStackSettings(RatingStackSettings):
    """The section `[models.rating_stack]`. Defaults limit the fit time at each cutoff."""

    dot_sizes: tuple[PositiveInt, ...] = (4, 16)
    dense_sizes: tuple[PositiveInt, ...] = (4,)
    learning_rate: float = Field(0.03, gt=0)
    steps: int = Field(60, ge=1)
    batch_size: int = Field(16_384, ge=1)
    max_ratings: int = Field(200_000, ge=_MIN_RATINGS)
    """A log with more ratings is fitted on a sample of its users."""


class RatingStackMember(FeatureMember):
    """Predicts ratings with a stacked ensemble of embedding networks.

    Attributes:
        trained: The networks, with an embedding for every user of the fold.
    """

    trained: TrainedRatings

    name = "rating_stack"
    about = "Networks that predict a user's rating of an item."
    Settings = NightlyRatingStackSettings
    imports = ("torch",)
    explains = {"predicted_rating": None}

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: NightlyRatingStackSettings, context: Context) -> Self:
        if fold.users.rating is None:
            raise TooLittleDataError  # A log with no ratings needs no note.
        rating_count = fold.users.count_ratings()
        if rating_count < _MIN_RATINGS:
            raise TooLittleDataError(
                f"There are under {_MIN_RATINGS} early ratings, so the rating stack is dropped."
            )
        max_events = len(fold.users.item) * settings.max_ratings // rating_count
        users = fold.users.sample(max_events, context.seed)
        options = settings.model_dump(exclude={"max_ratings"})
        model = RatingStack(seed=context.seed, compute=context.compute, **options)
        ratings = users.get_last_ratings()
        rows = get_entry_rows(ratings)
        trained = model.fit_rows(rows, ratings.indices, ratings.data, ratings.shape)
        if users is fold.users:
            return cls(trained)
        return cls(extend_to_all_users(trained, ratings, fold.users.get_last_ratings(), users.rows))

    @classmethod
    @override
    def memory(cls, size: Size, settings: NightlyRatingStackSettings) -> dict[str, float]:
        width = sum(settings.dot_sizes + settings.dense_sizes) + 4
        embedding_bytes = 4.0 * (2 * size.users + 16 * size.items) * width
        return {"dot_sizes": embedding_bytes + 10 * size.events}

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        user_indices = request.users.rows[pairs.rows]
        return [Feature("predicted_rating", self.trained.predict_rows(user_indices, pairs.items))]

    @override
    def explain(self, request: Request, item: int) -> MemberExplanation:
        rating = float(self.trained.predict_rows(request.users.rows, np.array([item]))[0])
        return MemberExplanation({"predicted_rating": rating}, f"Predicted rating: {rating:.2f}.")

    @override
    def compute_metrics(self, holdout: Holdout) -> Metrics:
        """Compute the RMSE of each base network, of the stack, and of the global mean."""
        users, items, ratings = holdout.ratings
        if not len(ratings):
            return {}
        base_predictions = self.trained.predict_bases(users, items)
        predictions = {f"rmse_{name}": values for name, values in base_predictions.items()}
        predictions["rmse"] = self.trained.predict_rows(users, items)
        predictions["rmse_mean"] = np.array(self.trained.mean)
        return {
            name: float(np.mean((values - ratings) ** 2) ** 0.5)
            for name, values in predictions.items()
        }
