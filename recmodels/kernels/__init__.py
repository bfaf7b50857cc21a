"""Compiled sparse products and top-k selection, the `kernel` decorator and the thread budget.

The imports are lazy, so that a command which only needs `Compute` does not load numba.
"""

lazy from nightrec.recmodels.kernels.arrays import (
    CsrArrays,
    get_entry_rows,
    multiply_to_dense,
    replace_values,
    sum_columns,
    to_canonical_csr,
)
lazy from nightrec.recmodels.kernels.bitsets import EligibilityMask
lazy from nightrec.recmodels.kernels.compute import Compute, split_into_slices
lazy from nightrec.recmodels.kernels.products import gather_entries, product
lazy from nightrec.recmodels.kernels.simd import kernel
lazy from nightrec.recmodels.kernels.top_k import (
    NO_ITEM,
    Pairs,
    RankedLists,
    gather_list_values,
    select_top_candidates,
    union_rows,
)
