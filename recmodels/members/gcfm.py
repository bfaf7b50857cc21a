"""The GCFM ranker, which is trained at each cutoff on all earlier windows."""

import math
from typing import Any, Literal, Self, override

import numpy as np
import polars as pl
from pydantic import Field

from nightrec.recmodels.algorithms.boosted_trees import compute_feature_gains
from nightrec.recmodels.algorithms.gcfm.fields import MAX_FIELDS
from nightrec.recmodels.algorithms.gcfm.settings import GCFMSettings
from nightrec.recmodels.algorithms.gcfm.trained import TrainedGCFM
from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import NO_ITEM
from nightrec.recmodels.members import (
    Between,
    Context,
    IndexMapping,
    MemberExplanation,
    Ranker,
    Request,
)
from nightrec.recmodels.members.attributes import ATTRIBUTE_FEATURE_PREFIXES
from nightrec.recmodels.members.candidates import generate_candidates
from nightrec.recmodels.members.crossings import explain_crossings
from nightrec.recmodels.members.ranker import TrainingExamples, to_feature_matrix
lazy from nightrec.recmodels.algorithms.gcfm.model import GCFM

_WARM_START_STEP_DIVISOR = 3  # A warm-started fit takes fewer steps.
_MIN_RANKED_FIELD_FRACTION = 2 / 3


class NightlyGCFMSettings(GCFMSettings):
    """The section `[models.gcfm]`. Defaults limit the cost of scoring every candidate."""

    max_fields: int = Field(24, ge=2, le=200)  # The cost is quadratic in it.
    """The number of fields. Attributes and affinities are always among them. The other features
    are selected by gain in boosted trees, and get at least two thirds of this number."""
    dim: int = Field(8, ge=1, le=256)
    graph: Literal["nearest", "threshold"] = "threshold"
    bins: int = Field(8, ge=2, le=1024)
    learning_rate: float = Field(0.02, gt=0)
    l2: float = Field(50.0, ge=0)
    vector_l2: float = Field(0.2, ge=0)
    max_steps: int = Field(300, ge=1)
    patience: int | None = Field(2, ge=1)


class GCFMMember(Ranker):
    """Ranks the candidates with a graph-convolved factorization machine.

    Attributes:
        trained: The fitted GCFM network.
        additive: An ablated network with no feature crossings, to measure their gain. It is fitted
            only for the test window.
    """

    trained: TrainedGCFM
    additive: TrainedGCFM | None = None

    name = "gcfm"
    about = "A network that orders the other models' proposals."
    Settings = NightlyGCFMSettings
    search_space = {
        "dim": [4, 8, 16],
        "layers": range(1, 3),
        "filters": range(1, 5),
        "density": Between(0.2, 1.0, log=False),
        "graph": ["nearest", "threshold"],
        "pooling": ["sum", "mean", "max"],
        "hidden": [0, 32, 64],
        "bins": [4, 8, 16, 32],
        "dropout": Between(0.0, 0.4, log=False),
        "learning_rate": Between(0.002, 0.03),
        "l2": Between(1, 300),
    }
    imports = ("torch",)
    explains = {"crossings": []}

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: NightlyGCFMSettings, context: Context) -> Self:
        examples = TrainingExamples.from_evidence(fold, context)
        start = context.start.trained if isinstance(context.start, cls) else None
        if start and {field.name for field in start.fields} <= set(examples.feature_names):
            feature_names = [field.name for field in start.fields]
            max_steps = math.ceil(settings.max_steps / _WARM_START_STEP_DIVISOR)
        else:
            start = None
            feature_names = _select_features(examples, settings.max_fields, context)
            max_steps = settings.max_steps
        training = examples.select_split("training", feature_names)
        validation = examples.select_split("validation", feature_names)
        options = settings.model_dump(exclude={"max_fields"}) | {"seed": context.seed}

        def train_network(overrides: dict[str, Any], **fit_options: Any) -> TrainedGCFM:
            model = GCFM(compute=context.compute, **options | overrides)
            return model.fit(
                training.frame,
                training.labels,
                weights=training.weights,
                groups=training.groups,
                validation=validation,
                **fit_options,
            ).trained

        trained = train_network({"max_steps": max_steps}, on_check=context.on_check, start=start)
        additive = train_network({"density": 0}) if context.stage == "test" else None
        return cls(trained, additive)

    @override
    def carried(self, moves: IndexMapping) -> Self:
        """Return the fit unchanged, since it contains no user or item indices."""
        return self

    @override
    def predict_logits(self, frame: pl.DataFrame) -> np.ndarray:
        return self.trained.predict_logits(frame)

    @override
    def get_ablated_variants(self) -> dict[str, Ranker]:
        return {"crossings": type(self)(self.additive)} if self.additive else {}

    @override
    def explain(self, request: Request, item: int) -> MemberExplanation | None:
        if not request.users.liked.nnz:
            return None
        candidates = generate_candidates(request, extra_item=item)
        row = candidates.frame.filter(candidates.items[candidates.items != NO_ITEM] == item)
        return explain_crossings(self.trained, row, request.members.keys())


def _select_features(examples: TrainingExamples, max_fields: int, context: Context) -> list[str]:
    """Return the names of the attributes, affinities and text features, and of the best others.

    The others are ranked by their gain in boosted trees, and fill the rest of `max_fields`, or
    `_MIN_RANKED_FIELD_FRACTION` of it if that is more.
    """
    frame, labels, weights, _ = examples.select_split("training")
    numeric_names = [column.name for column in frame if column.dtype.is_numeric()]
    gains = compute_feature_gains(
        to_feature_matrix(frame, numeric_names),
        labels,
        weights / weights.mean(),
        context.seed,
        context.compute.threads,
    )
    by_gain = [numeric_names[index] for index in np.argsort(-gains, kind="stable")]
    ranked_names = [name for name in by_gain if not name.startswith(ATTRIBUTE_FEATURE_PREFIXES)]
    required_count = frame.width - len(ranked_names)
    ranked_count = max(
        max_fields - required_count, math.ceil(max_fields * _MIN_RANKED_FIELD_FRACTION)
    )
    dropped_names = set(ranked_names[min(ranked_count, max(MAX_FIELDS - required_count, 0)) :])
    return [name for name in frame.columns if name not in dropped_names]
