"""The cost of each list rule: the NDCG increase when only that rule is disabled."""

from dataclasses import replace

import numpy as np

from nightrec.recmodels.data import Fold, metrics
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.evaluation.ablation import subsample_rows
from nightrec.recmodels.evaluation.selection import ModelSelection
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import ListGenerator
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.training import Fits, get_fitted_members
from nightrec.schemas import Metrics
from nightrec.schemas.lists import BUSINESS_RULES, ListRules

_MAX_ROWS = 1000  # Each rule may cost one pass of the ranker over these rows.


def measure_main_rule_costs(
    holdout: Holdout, fits: Fits, selection: ModelSelection, policy: Policy, compute: Compute
) -> dict:
    """Apply `measure_rule_costs` to the selected model and `[lists]`, on the test window."""
    settings = policy.setup.lists
    rules = holdout.with_served_rules(policy).rules
    request = Request(holdout.fold, rules, get_fitted_members(fits))
    return measure_rule_costs(selection.model, request, holdout.truth, settings, policy, compute)


def measure_rule_costs(
    generator: ListGenerator,
    request: Request,
    truth: GroundTruth,
    settings: ListRules,
    policy: Policy,
    compute: Compute,
) -> dict[str, Metrics]:
    """Measure the NDCG cost of each active rule in `settings`, on at most `_MAX_ROWS` rows.

    Args:
        generator: The list generator to evaluate.
        request: The query rows, with all rules enabled.
        truth: Each row's relevant items.
        settings: The config section that `request.rules` was built from.
        policy: The tables that the rules read.
        compute: The thread budget.

    Returns:
        By config key, the `cost`, the `low` and `high` ends of its interval, and the `ndcg` under
        all rules. `stopped` is the exclusion of discontinued items, and `all` is every rule.
    """
    relaxations = _build_relaxations(settings, request.fold)
    if not relaxations:
        return {}
    variants = [(generator, request.rules)]
    for relaxed_settings in relaxations.values():
        variants.append((generator, Rules.from_settings(request.fold, relaxed_settings, policy)))
    request, truth = subsample_rows(request, truth, _MAX_ROWS)
    ndcg, *relaxed_ndcgs = compute_generator_ndcg(variants, request, truth, compute)
    mean_ndcg = float(ndcg.mean())
    costs = {}
    for name, relaxed_ndcg in zip(relaxations, relaxed_ndcgs, strict=True):
        cost = metrics.compute_mean_interval(relaxed_ndcg - ndcg)
        costs[name] = {"cost": cost.mean, "low": cost.low, "high": cost.high, "ndcg": mean_ndcg}
    return costs


def compute_generator_ndcg(
    variants: list[tuple[ListGenerator, Rules]],
    request: Request,
    truth: GroundTruth,
    compute: Compute,
) -> list[np.ndarray]:
    """Return the per-row NDCG of each (generator, rules) pair in `variants`.

    All variants reuse the score cache of each block of `request`.
    """

    def compute_block_ndcg(block: Request, rows: slice) -> list[np.ndarray]:
        block_truth = truth.take(rows)
        return [
            block_truth.compute_ndcg(generator.generate_lists(replace(block, rules=rules)).items)
            for generator, rules in variants
        ]

    first_generator, _ = variants[0]
    _, listed_ids = first_generator.get_listed_ids(request)
    blocks = request.map_blocks(compute_block_ndcg, compute, len(listed_ids))
    return [np.concatenate(variant_blocks) for variant_blocks in zip(*blocks, strict=True)]


def _build_relaxations(settings: ListRules, fold: Fold) -> dict[str, ListRules]:
    """Return copies of `settings` with one active rule disabled, and with all disabled."""
    keys = [key for key in ("deny", "max_per_category", *BUSINESS_RULES) if getattr(settings, key)]
    relaxations = {key: settings.with_defaults_for(key) for key in keys}
    keep_stopped = {"keep_stopped": True}
    if not settings.keep_stopped and fold.is_discontinued.any():
        relaxations["stopped"] = settings.model_copy(update=keep_stopped)
    if len(relaxations) > 1:
        relaxations["all"] = settings.with_defaults_for(*keys).model_copy(update=keep_stopped)
    return relaxations
