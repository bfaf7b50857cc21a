"""GCFM's explanations, which name crossings such as "risk level Conservative x category Bond"."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from nightrec.recmodels.algorithms.gcfm.fields import InputField
from nightrec.recmodels.algorithms.gcfm.trained import TrainedGCFM
from nightrec.recmodels.members import MemberExplanation
from nightrec.recmodels.members.attributes import AFFINITY_PREFIX, ITEM_PREFIX, USER_PREFIX

_EXPLAINED_CROSSING_COUNT = 8
_RESERVED_CROSSING_COUNT = 3
_WORD_BOUNDARY = re.compile(r"_+|(?<=[a-z])(?=[A-Z])")
_LEVELS = ("low", "medium", "high")  # Thirds of the training rows.


def explain_crossings(
    model: TrainedGCFM, row: pl.DataFrame, member_names: Collection[str]
) -> MemberExplanation:
    """Return the strongest crossings of the one `row` of features, strongest first.

    `_RESERVED_CROSSING_COUNT` of them are the strongest crossings of a user attribute with an item
    attribute, if there are any, since those are the fields that a reader knows.
    """
    crossings = model.explain(row).drop("row").to_dicts()
    reserved = []
    if model.background is not None:  # A release of format 2 reports the crossings that it did.
        reserved = list(filter(_crosses_attributes, crossings))[:_RESERVED_CROSSING_COUNT]
    others = [crossing for crossing in crossings if crossing not in reserved]
    selected = reserved + others[: _EXPLAINED_CROSSING_COUNT - len(reserved)]
    selected.sort(key=lambda crossing: -abs(crossing["contribution"]))
    rows = []
    for crossing in selected:
        crossing["description"] = describe_crossing(crossing, model.fields, member_names)
        rows.append({"crossing": crossing["description"], "contribution": crossing["contribution"]})
    sentence = "GCFM's strongest crossings, in logits:"
    if reserved:
        template = "Of the attributes, {description} has the most effect: {contribution:+.2f}."
        sentence = f"{template.format_map(reserved[0])} {sentence}"
    return MemberExplanation({"crossings": selected}, sentence, rows)


def describe_crossing(
    crossing: Mapping[str, Any], fields: Iterable[InputField], member_names: Collection[str] = ()
) -> str:
    """Describe a row of `TrainedGCFM.explain`, with a user attribute first.

    An attribute is shown with its value. A derived feature has no unit that a reader would know,
    so it is shown with its level among the training rows.

    Args:
        crossing: The names and the values of the two fields.
        fields: The fields of the model.
        member_names: A feature with one of these names is that member's score.
    """
    fields_by_name = {field.name: field for field in fields}
    values = {crossing[key]: crossing[f"{key}_value"] for key in ("field", "neighbour")}
    names = sorted(values, key=lambda name: not name.startswith(USER_PREFIX))
    descriptions = []
    for name in names:
        label = _format_label(f"{name} score" if name in member_names else name, fields_by_name)
        descriptions.append(f"{label} {_format_value(fields_by_name[name], values[name])}")
    return " x ".join(descriptions)


def _crosses_attributes(crossing: Mapping[str, Any]) -> bool:
    """Return whether `crossing` pairs a user attribute and an item attribute that have values."""
    names = sorted((crossing["field"], crossing["neighbour"]))
    has_values = None not in (crossing["field_value"], crossing["neighbour_value"])
    return has_values and names[0].startswith(ITEM_PREFIX) and names[1].startswith(USER_PREFIX)


def _format_label(name: str, fields: Mapping[str, InputField]) -> str:
    """Return the feature `name` as words. The table is named only if both have that column."""
    if name.startswith(AFFINITY_PREFIX):
        name = f"{name.removeprefix(AFFINITY_PREFIX)} affinity"
    elif name.startswith((ITEM_PREFIX, USER_PREFIX)):
        table_name, _, column_name = name.partition(".")
        is_ambiguous = ITEM_PREFIX + column_name in fields and USER_PREFIX + column_name in fields
        name = f"{table_name} {column_name}" if is_ambiguous else column_name
    return _WORD_BOUNDARY.sub(" ", name).lower()


def _format_value(field: InputField, value: str | None) -> str:
    if value is None:
        return "none"
    if field.knots is None or field.name.startswith((ITEM_PREFIX, USER_PREFIX)):
        return value
    # The knots are the distinct quantiles of the training rows.
    quantile = np.interp(float(value), field.knots, np.linspace(0, 1, len(field.knots)))
    return _LEVELS[min(int(quantile * len(_LEVELS)), len(_LEVELS) - 1)]
