"""Diagnosis of a shelf without rows: its rules exclude every item, or it has nothing to list."""

from dataclasses import replace

import numpy as np

from nightrec.recmodels.kernels import split_into_slices
from nightrec.recmodels.serving.release import Release, get_user_keyed_lists

_BATCH_KEY_COUNT = 200  # Small, since the search ends at the first batch that has a row.


def is_emptied_by_rules(release: Release, name: str) -> bool:
    """Return whether the empty shelf `name` of `release` has rows once every item is eligible.

    A shelf for which the result is False is empty through a fault, such as a `together` shelf on
    a log whose orders have one item each.
    """
    builder = release.get_shelf_builder(name)
    all_items = np.ones_like(builder.rules.allowed)
    builder = builder.with_rules(replace(builder.rules, allowed=all_items, where=None))
    shelf = release.shelves[name]
    keys = shelf.get_keys(builder.full_request)
    is_keyed_by_user = name in get_user_keyed_lists(release.policy.setup)
    for batch in split_into_slices(len(keys), _BATCH_KEY_COUNT):
        if is_keyed_by_user:
            queries = release.fold.users.take(batch)
        else:
            queries = shelf.build_query_rows(release.fold, keys[batch])
        if not builder.build_table(queries).is_empty():
            return True
    return False
