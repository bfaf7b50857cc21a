"""The interaction effect of each pair of fields on a sample's logit.

Let f(S) be the sample's mean logit when the fields in S take the values of the background samples.
The interaction effect of the fields i and j is f({}) - f({i}) - f({j}) + f({i, j}). The bias and
all main effects cancel in it, whichever of the network's weights represent them.
"""

import math
from typing import Any

import numpy as np
import polars as pl

from nightrec.recmodels.algorithms.gcfm.fields import EncodedSamples, InputField
from nightrec.recmodels.algorithms.gcfm.scoring import CompiledScorer

BACKGROUND_SAMPLE_COUNT = 32


def build_background(
    fields: list[InputField], samples: EncodedSamples, seed: int
) -> EncodedSamples:
    """Summarise each field's distribution in `samples` by evenly spaced quantiles.

    The quantiles of each field are shuffled independently with `seed`, so the result keeps no
    association between fields, and copies no training row.

    Returns:
        `BACKGROUND_SAMPLE_COUNT` synthetic samples.
    """
    rng = np.random.default_rng(seed)
    quantiles = (np.arange(BACKGROUND_SAMPLE_COUNT) + 0.5) / BACKGROUND_SAMPLE_COUNT
    ranks = (quantiles * len(samples.rows)).astype(int)
    field_indices = []
    first_slot = 0
    for field in fields:
        # The first slot has the lower knot or the category, and a higher weight nearer to the knot.
        order = np.lexsort((-samples.weights[:, first_slot], samples.rows[:, first_slot]))
        field_indices.append(rng.permutation(order[ranks]))
        first_slot += field.slots
    indices = np.column_stack(field_indices)[:, _get_slot_fields(fields)]
    return EncodedSamples(*(np.take_along_axis(array, indices, axis=0) for array in samples))


def compute_interaction_effects(
    scorer: CompiledScorer,
    fields: list[InputField],
    samples: EncodedSamples,
    background: EncodedSamples,
) -> np.ndarray:
    """Return the interaction effects on the logits of `scorer`, relative to `background`.

    Returns:
        Shape (n_samples, n_fields, n_fields). A pair's effect is above the diagonal, and all other
        entries are 0.
    """
    field_count = len(fields)
    is_field_slot = _get_slot_fields(fields) == np.arange(field_count)[:, None]
    effects = np.zeros((len(samples.rows), field_count, field_count))
    for index, logit in enumerate(scorer.predict_logits(samples)):
        sample = EncodedSamples(samples.rows[index], samples.weights[index])
        single_logits = _compute_mean_logits(scorer, sample, background, is_field_slot)
        for field in range(field_count - 1):
            neighbours = slice(field + 1, None)
            is_pair_slot = is_field_slot[field] | is_field_slot[neighbours]
            pair_logits = _compute_mean_logits(scorer, sample, background, is_pair_slot)
            effects[index, field, neighbours] = (logit - single_logits[field]) - (
                single_logits[neighbours] - pair_logits
            )
    return effects


def format_cells(frame: pl.DataFrame) -> pl.Series:
    """Return the cells of `frame` as text in row-major order, with null for a missing value."""
    return pl.Series([_format_cell(cell) for row in frame.rows() for cell in row], dtype=pl.String)


def _format_cell(cell: Any) -> str | None:
    if isinstance(cell, float):
        return None if math.isnan(cell) else f"{cell:g}"
    if isinstance(cell, list):
        return ", ".join(str(tag) for tag in cell if tag is not None) or None
    return None if cell is None else str(cell)


def _get_slot_fields(fields: list[InputField]) -> np.ndarray:
    """Return the index in `fields` of each slot's field."""
    return np.repeat(np.arange(len(fields)), [field.slots for field in fields])


def _compute_mean_logits(
    scorer: CompiledScorer, sample: EncodedSamples, background: EncodedSamples, masks: np.ndarray
) -> np.ndarray:
    """Return the mean logit of `sample` with each mask's slots replaced from `background`.

    `masks` is Boolean, of shape (n_masks, n_slots).
    """
    arrays = []
    for sample_slots, background_slots in zip(sample, background, strict=True):
        variants = np.where(masks[:, None], background_slots, sample_slots)
        arrays.append(np.asfortranarray(variants.reshape(-1, len(sample_slots))))
    logits = scorer.predict_logits(EncodedSamples(*arrays))
    return logits.reshape(len(masks), -1).mean(axis=1, dtype=np.float64)
