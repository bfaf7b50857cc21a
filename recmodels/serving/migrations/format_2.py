"""Reader for release format 2, which has no log statistics, and legacy field and feature names."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, override

import numpy as np

from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.rules.rule_types import resolve_rule_types
from nightrec.recmodels.serving.migrations.feature_names import (
    get_new_feature_names,
    rename_features,
)
from nightrec.recmodels.serving.model_reader import ModelReader
from nightrec.schemas.documents import rename_fields
from nightrec.schemas.table_types import StoredTypes
lazy from nightrec.recmodels.members.registry import load_member_classes
lazy from nightrec.recmodels.serving.release import Release
lazy from nightrec.schemas.expressions import TypeMismatchError

_NEW_FOLD_FIELDS = {"pace": "time_scale", "dated": "has_timestamps"}
_NEW_USER_BATCH_FIELDS = {"now": "cutoff_day", "starts": "indptr", "facts": "rule_attributes"}


class Format2Reader(ModelReader):
    """Reads the model files of format 2."""

    @override
    def read_release(self, user_ids: Collection[str] | None = None) -> Release:
        """Read all users, regardless of `user_ids`, and compute the statistics and the types."""
        release = super().read_release()
        statistics = release.fold.compute_statistics(Compute())
        fold = replace(release.fold, statistics=statistics)
        return replace(release, fold=fold, policy=_add_column_types(release.policy))

    @override
    def read_shared_tree(self) -> Any:
        tree = super().read_shared_tree()
        fold = rename_fields(tree["fold"], _NEW_FOLD_FIELDS)
        fold["users"] = rename_fields(fold["users"], _NEW_USER_BATCH_FIELDS)
        # In format 2, a shelf's `deny` and `where` replaced those of `[lists]`.
        for shelf in tree["policy"]["setup"]["shelves"].values():
            shelf["override_filters"] = True
        return tree | {"fold": fold}

    @override
    def read_member_fields(self, member_name: str, user_arrays: Mapping[str, np.ndarray]) -> Any:
        fields = super().read_member_fields(member_name, user_arrays)
        if member_name == "gcfm":
            # Format 2 had no `distance` setting, and built every field graph by this distance.
            for network in filter(None, (fields["trained"], fields.get("additive"))):
                network["settings"]["distance"] = "euclidean"
        classes = load_member_classes()
        if member_name in classes and classes[member_name].role == "ranker":
            new_names = get_new_feature_names(classes)
            return {name: rename_features(value, new_names) for name, value in fields.items()}
        return fields


def _add_column_types(policy: Policy) -> Policy:
    """Infer the column types of `policy`, which format 2 did not store.

    A stored rule cannot be corrected, so a column whose inferred type the rule rejects is left
    without a type. It is then read as the rule implies, with null for a value that does not fit.
    """
    values = policy.users.to_dict() | policy.items.to_dict()
    types = resolve_rule_types(policy.setup, values, StoredTypes())
    for settings in policy.setup.all_lists.values():
        for _, expression in settings.get_expressions():
            for _ in expression.names:
                try:
                    expression.bind_types(types)
                except TypeMismatchError as error:
                    types.pop(error.column or "", None)
    return replace(policy, types=types)
