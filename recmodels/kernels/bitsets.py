"""Bitsets, and the eligibility mask that is made of them.

A bitset is the last axis of a uint32 array. Element `i` is bit `i % 32` of word `i // 32`, and the
bits that pad the last word are zero. The operators `&`, `|` and `^` are the set operations.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels.arrays import get_entry_rows
from nightrec.recmodels.kernels.simd import count_set_bits, count_trailing_zeros, kernel

WORD_BITS = 32
# The number of prefixes that a `RangeBitsets` stores, which take 32 bytes for each element in all.
_PREFIX_COUNT = 256


def pack_bits(flags: np.ndarray) -> np.ndarray:
    """Convert the last axis of the boolean array `flags` to a bitset."""
    packed = np.packbits(flags, axis=-1, bitorder="little")
    words = create_empty_bitsets(flags.shape[:-1], flags.shape[-1])
    words.view(np.uint8)[..., : packed.shape[-1]] = packed
    return words


def unpack_bits(words: np.ndarray, size: int) -> np.ndarray:
    """Convert the bitsets `words` to booleans, with a last axis of length `size`."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    return np.unpackbits(packed, axis=-1, count=size, bitorder="little").view(bool)


def create_empty_bitsets(shape: tuple[int, ...], size: int) -> np.ndarray:
    """Return an array of `shape` empty bitsets, each with a capacity of `size` elements."""
    return np.zeros((*shape, -(-size // WORD_BITS)), np.uint32)


class EligibilityMask(NamedTuple):
    """A boolean rows x columns mask, in which equal rows can share one bitset.

    Attributes:
        bitsets: Shape (n_bitsets, n_words). Each is a set of columns.
        rows: int32 of shape (n_rows,). The index of each row's bitset.
        allowed: Booleans of shape (n_columns,). A false column is excluded from every row.
    """

    bitsets: np.ndarray
    rows: np.ndarray
    allowed: np.ndarray

    @classmethod
    def from_allowed(cls, allowed: np.ndarray, n_rows: int) -> EligibilityMask:
        """Create a mask in which every row equals `allowed`, of shape (n_columns,)."""
        return cls(pack_bits(allowed[None]), np.zeros(n_rows, np.int32), np.array(allowed))

    def restrict_to(self, allowed: np.ndarray) -> EligibilityMask:
        """Return a mask that also excludes, in every row, the columns where `allowed` is False."""
        return self._replace(allowed=self.allowed & allowed)

    def intersect_mask(self, other: EligibilityMask) -> EligibilityMask:
        """Return the mask of the pairs that both this mask and `other` allow."""
        pair_codes = self.rows.astype(np.int64) * len(other.bitsets) + other.rows
        _, first_rows, rows = np.unique(pair_codes, return_index=True, return_inverse=True)
        bitsets = self.bitsets[self.rows[first_rows]]
        bitsets &= other.bitsets[other.rows[first_rows]]
        return EligibilityMask(bitsets, rows.astype(np.int32), self.allowed & other.allowed)

    def is_allowed(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the mask value at each pair of `rows` and `columns`, which broadcast together."""
        words = self.bitsets[self.rows[rows], columns // WORD_BITS]
        bits = np.uint32(1) << (columns % WORD_BITS).astype(np.uint32)
        return ((words & bits) != 0) & self.allowed[columns]

    def to_bitsets(self) -> np.ndarray:
        """Return the allowed columns of each row, as bitsets of shape (n_rows, n_words)."""
        return self.bitsets[self.rows] & pack_bits(self.allowed)

    def count_allowed(self, excluded: sparse.csr_array) -> np.ndarray:
        """Count each row's allowed columns that have no entry in the same row of `excluded`."""
        excluded_rows = get_entry_rows(excluded)
        excluded_counts = np.bincount(
            excluded_rows,
            weights=self.is_allowed(excluded_rows, excluded.indices),
            minlength=len(self.rows),
        )
        return (
            _count_common_bits(self.bitsets, pack_bits(self.allowed))[self.rows] - excluded_counts
        )


class RangeBitsets(NamedTuple):
    """An index that returns the bitset of any slice of `elements` in O(n_words) time.

    A slice is the symmetric difference of two prefixes. The index stores every `step`th prefix.

    Attributes:
        elements: int32 set elements in any order. An element can recur, but not within one slice.
        step: The number of elements between two stored prefixes.
        prefixes: Shape (n_prefixes, n_words). Row `i` has the elements that occur an odd number
            of times in `elements[: i * step]`.
    """

    elements: np.ndarray
    step: int
    prefixes: np.ndarray

    @classmethod
    def from_elements(cls, elements: np.ndarray, size: int) -> RangeBitsets:
        """Index `elements`, whose values are less than `size`."""
        elements = elements.astype(np.int32)
        step = max(len(elements) // _PREFIX_COUNT, WORD_BITS)
        prefixes = create_empty_bitsets((len(elements) // step + 1,), size)
        _fill_prefixes(elements, step, prefixes)
        return cls(elements, step, prefixes)

    def select_slices(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the bitset of `elements[start:stop]` for each of `starts` and `stops`."""
        return _select_slices(self, starts.astype(np.int64), stops.astype(np.int64))


@kernel
def has_bit(bitset: np.ndarray, element: int) -> bool:
    """Return whether the one-dimensional `bitset` contains the non-negative `element`."""
    index = np.uint64(element)
    return (bitset[index // np.uint64(WORD_BITS)] >> (index % np.uint64(WORD_BITS))) & 1 != 0


@kernel
def toggle_bit(bitset: np.ndarray, element: int) -> None:
    """Add `element` to the one-dimensional `bitset`, or remove it if it is present."""
    bitset[element // WORD_BITS] ^= 1 << (element % WORD_BITS)


@kernel
def list_common_bits(first: np.ndarray, second: np.ndarray, elements: np.ndarray) -> int:
    """Write the intersection of two bitsets to `elements`, in ascending order.

    Returns:
        The size of the intersection, or -1 if it exceeds the length of `elements`.
    """
    count = 0
    for index in range(len(first)):
        word = np.int64(first[index] & second[index])
        while word:
            if count == len(elements):
                return -1
            elements[count] = index * WORD_BITS + count_trailing_zeros(word)
            count += 1
            word &= word - 1
    return count


@kernel
def intersect_by_row(
    result: np.ndarray, rows: np.ndarray, bitsets: np.ndarray, indices: np.ndarray
) -> None:
    """Intersect `result[rows[i]]` with `bitsets[indices[i]]` in place, for each `i`."""
    for pair in range(len(rows)):
        target = result[rows[pair]]
        source = bitsets[indices[pair]]
        for index in range(len(target)):
            target[index] &= source[index]


@kernel
def _count_common_bits(bitsets: np.ndarray, other: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(bitsets), np.int64)
    for row in range(len(bitsets)):
        count = 0
        for index in range(len(other)):
            count += count_set_bits(np.int64(bitsets[row, index] & other[index]))
        counts[row] = count
    return counts


@kernel
def _toggle_bits(bitset: np.ndarray, elements: np.ndarray) -> None:
    for element in elements:
        toggle_bit(bitset, element)


@kernel
def _fill_prefixes(elements: np.ndarray, step: int, prefixes: np.ndarray) -> None:
    for row in range(1, len(prefixes)):
        for index in range(prefixes.shape[1]):
            prefixes[row, index] = prefixes[row - 1, index]
        _toggle_bits(prefixes[row], elements[(row - 1) * step : row * step])


@kernel
def _select_slices(index: RangeBitsets, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    step = index.step
    bitsets = np.zeros((len(starts), index.prefixes.shape[1]), np.uint32)
    for row in range(len(starts)):
        bitset = bitsets[row]
        start = starts[row]
        stop = stops[row]
        if stop - start <= step:
            _toggle_bits(bitset, index.elements[start:stop])
            continue
        first_prefix = index.prefixes[start // step]
        second_prefix = index.prefixes[stop // step]
        for word in range(len(bitset)):
            bitset[word] = first_prefix[word] ^ second_prefix[word]
        _toggle_bits(bitset, index.elements[start - start % step : start])
        _toggle_bits(bitset, index.elements[stop - stop % step : stop])
    return bitsets
