"""Fitting one shelf at one cutoff."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainValidator

from nightrec.recmodels.data import EventLog, Fold
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.members import Request
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.shelves.base import Shelf
from nightrec.recmodels.shelves.context import ShelfContext
from nightrec.recmodels.shelves.registry import SHELF_CLASSES, restore_shelf
from nightrec.recmodels.training.fits import Fits, get_fitted_members


@dataclass(frozen=True, eq=False)
class ShelfFit:
    """A wrapper that lets the result cache restore a shelf of any kind.

    Attributes:
        shelf: The fitted shelf.
    """

    shelf: Annotated[Shelf, PlainValidator(restore_shelf)]


def build_shelf_context(
    name: str, log: EventLog, fold: Fold, fits: Fits, policy: Policy, compute: Compute
) -> ShelfContext:
    """Build the `ShelfContext` of the shelf `name`. See `fit_shelf` for the arguments."""
    settings = policy.setup.shelves[name]
    request = Request(fold, Rules.from_settings(fold, settings, policy), get_fitted_members(fits))
    return ShelfContext(log, request, settings, policy, compute)


def fit_shelf(
    name: str, log: EventLog, fold: Fold, fits: Fits, policy: Policy, compute: Compute
) -> ShelfFit:
    """Fit the shelf `name` on `fold`.

    Args:
        name: The shelf's name in the config.
        log: All events, including any after the cutoff.
        fold: The data before the cutoff.
        fits: The members' fits at that cutoff.
        policy: The config and the tables that the rules read.
        compute: The thread budget.
    """
    context = build_shelf_context(name, log, fold, fits, policy, compute)
    return ShelfFit(SHELF_CLASSES[context.settings.kind].fit(context))
