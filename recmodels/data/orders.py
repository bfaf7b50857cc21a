"""Kernels that net returns and reversals against purchases, and mark an order's repeated lines.

Both kernels take parallel arrays sorted by user, item and time, and update `strength` or `flags` in
place. Both kernels process a pair's events in time order, so no event's strength or flags depend on
a later event.
"""

import numpy as np

from nightrec.recmodels.data.user_batch import BOUGHT, DISLIKED, RETURNED, SAME_ORDER, SEEN
from nightrec.recmodels.kernels import kernel

NO_ORDER = 0  # The order hash of an event that has no order id.
# The flags of an event of `events.reversals`, until `apply_returns` has netted its quantity.
PENDING_REVERSAL = RETURNED
_FULL_RETURN_TOLERANCE = 1e-5  # Relative to the returned quantity. It absorbs float32 rounding.


@kernel
def apply_returns(
    user: np.ndarray,
    item: np.ndarray,
    negated_quantity: np.ndarray,
    strength: np.ndarray,
    flags: np.ndarray,
) -> None:
    """Flag purchases, full returns and full reversals, updating `strength` and `flags` in place.

    A return that reduces the pair's net quantity to zero cancels the pair's positive feedback until
    the next purchase. A partial return has its strength and flags cleared, and so has no effect.
    An event with the flag `PENDING_REVERSAL` is netted in the same way, but if it ends the holding,
    the item is not seen, and any later positive event counts.
    """
    balance = 0.0
    is_returned = False
    for event, returned_quantity in enumerate(negated_quantity):
        if event and (user[event] != user[event - 1] or item[event] != item[event - 1]):
            balance = 0.0
            is_returned = False
        if returned_quantity < 0:  # A purchase.
            balance -= returned_quantity
            is_returned = False
            flags[event] |= BOUGHT
        elif returned_quantity > 0:
            balance -= returned_quantity
            is_reversal = flags[event] & PENDING_REVERSAL > 0
            strength[event] = 0
            flags[event] = 0
            if balance < _FULL_RETURN_TOLERANCE * returned_quantity:
                balance = 0.0
                is_returned = not is_reversal
                flags[event] = DISLIKED if is_reversal else SEEN | DISLIKED | RETURNED
        elif is_returned:
            strength[event] = 0


@kernel
def mark_repeated_order_lines(
    user: np.ndarray, item: np.ndarray, order: np.ndarray, strength: np.ndarray, flags: np.ndarray
) -> None:
    """Set `SAME_ORDER` in `flags`, in place, on each repeated line of an item in an order."""
    previous = -1
    for event in range(len(order)):
        if strength[event] > 0 and order[event] != NO_ORDER:
            if (
                previous >= 0
                and user[event] == user[previous]
                and item[event] == item[previous]
                and order[event] == order[previous]
            ):
                flags[event] |= SAME_ORDER
            previous = event
