"""Evaluating a shelf against its simple baseline."""

from dataclasses import replace

from nightrec.recmodels.data import EventLog, Fold, metrics
from nightrec.recmodels.evaluation.rule_costs import compute_generator_ndcg, measure_rule_costs
from nightrec.recmodels.evaluation.selection import ModelSelection
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.members import Request
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.shelves.registry import SHELF_CLASSES
from nightrec.recmodels.training import Fits
from nightrec.recmodels.training.shelf_fits import build_shelf_context
from nightrec.schemas.manifest import ShelfRecord


def measure_shelf(
    name: str,
    log: EventLog,
    fold: Fold,
    fits: Fits,
    policy: Policy,
    selection: ModelSelection,
    end_day: float,
    compute: Compute,
) -> ShelfRecord:
    """Fit the shelf `name` on `fold`, and evaluate it against the best baseline to `end_day`.

    The shelf and its baselines use the same list rules.

    Args:
        name: The shelf's name in the config.
        log: All events, including those of the window.
        fold: The data before the cutoff.
        fits: The members' fits at that cutoff.
        policy: The config and the tables that the rules read.
        selection: The model to publish, which some kinds of shelf rank by.
        end_day: The end of the window, in days since the epoch.
        compute: The thread budget.

    Returns:
        The shelf's record for the manifest. It has no metrics if the window has no test case.
    """
    context = build_shelf_context(name, log, fold, fits, policy, compute)
    shelf = SHELF_CLASSES[context.settings.kind].fit(context)
    rows, truth = shelf.build_evaluation_cases(context, end_day)
    record = ShelfRecord(kind=shelf.kind, baseline=shelf.baseline, cases=len(rows), k=truth.k)
    if not len(rows):
        return record
    # The gate measures clicks, so the blend with preference is turned off.
    generator = shelf.get_list_generator(replace(selection.model, preference=0.0), fold)
    rules = context.request.rules
    request = Request(replace(fold, users=rows), rules, context.request.members)
    variants = [(generator, rules)]
    variants += [(baseline, rules) for baseline in shelf.build_baselines(context)]
    shelf_ndcg, *baseline_ndcgs = compute_generator_ndcg(variants, request, truth, compute)
    best_baseline_ndcg = max(baseline_ndcgs, key=lambda ndcg: ndcg.mean())
    record.metrics = metrics.compare_paired(shelf_ndcg, best_baseline_ndcg)
    record.rules = measure_rule_costs(generator, request, truth, context.settings, policy, compute)
    return record
