"""EASE (Steck 2019): each item as a ridge regression on the others, solved in closed form."""

from typing import Self

import numpy as np
from pydantic import Field
from scipy import linalg

from nightrec.recmodels.data import Fold
from nightrec.recmodels.members import Between, Context, Member, Request, Size
from nightrec.schemas import Section


class EaseSettings(Section):
    l2: float = Field(400.0, gt=0)
    """The penalty on the weights' squares."""
    max_items: int = Field(3000, ge=1)
    """Only this many of the most used items take part, since the solve is cubic."""


class Ease(Member):
    items: np.ndarray
    weights: np.ndarray

    name = "ease"
    about = "Items that go with those in the user's history, by one ridge regression."
    Settings = EaseSettings
    search_space = {"l2": Between(10, 10_000)}

    @classmethod
    def fit(cls, fold: Fold, settings: EaseSettings, context: Context) -> Self:
        items = np.sort(np.argsort(-fold.trends.users, kind="stable")[: settings.max_items])
        x = fold.users.liked[:, items]
        gram = (x.T @ x).toarray() + settings.l2 * np.eye(len(items), dtype=np.float32)
        inverse = linalg.inv(gram, assume_a="pos")
        weights = -inverse / inverse.diagonal()
        np.fill_diagonal(weights, 0)
        return cls(items, np.ascontiguousarray(weights))

    @classmethod
    def memory(cls, size: Size, settings: EaseSettings) -> dict[str, float]:
        return {"max_items": 20.0 * min(size.items, settings.max_items) ** 2}

    def score(self, request: Request) -> np.ndarray:
        liked = request.users.liked
        scores = np.zeros(liked.shape, np.float32)
        scores[:, self.items] = liked[:, self.items] @ self.weights
        return scores
