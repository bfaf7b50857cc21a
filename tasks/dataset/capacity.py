"""Memory estimates, used to reject runs that exceed the budget and to limit concurrent fits."""

import math
import os
from collections.abc import Mapping
from pathlib import Path

from nightrec.recmodels.members import Size
from nightrec.recmodels.serving.published_users import NO_EVENTS_COST
from nightrec.recmodels.shelves.registry import SHELF_CLASSES
from nightrec.recmodels.training import FitJob, TrainingPlan
from nightrec.schemas import ConfigError, lists
from nightrec.tasks.runtime import Run, limits

SHARD_USERS = 8_000  # In one shard of the lists that are keyed by user.
SHARD_ROWS = 250_000  # In one shard of a shelf whose keys are items or groups.
_LIBRARY_BYTES = 1.5e9  # The interpreter and its libraries.
_BYTES_PER_EVENT = 80.0  # In a fold.
_BYTES_PER_ITEM = 2000.0  # In a fold.
_BYTES_PER_TABLE_USER = 200.0  # The id and the rules' attributes, in the copies that a run makes.
_BYTES_PER_LIST_ROW = 600.0  # While a shard is generated.
# An index and a score of 4 bytes each, in the copies that fitting and saving a shelf make.
_BYTES_PER_SHELF_SCORE = 32.0
_MAX_DEPTH_FACTOR = 10  # Rules that rerank a list read up to this many times its length.
# By the controller field of /proc/self/cgroup, which also names the mount: cgroup v2, then v1.
_CGROUP_LIMIT_FILES = {"": ("memory.max", "memory.high"), "memory": ("memory.limit_in_bytes",)}


def check_capacity(
    run: Run,
    size: Size,
    plan: TrainingPlan,
    shelf_key_counts: Mapping[str, int] | None = None,
    table_user_count: int = 0,
    user_cost: float | None = None,
) -> None:
    """Reject `run` if its estimated memory use exceeds the budget even with sequential fits.

    Args:
        run: The run, whose config specifies the budget.
        size: The log's counts of events, users and items.
        plan: The members that will be fitted.
        shelf_key_counts: The number of keys of each shelf that is not keyed by user, if known.
        table_user_count: The number of users in the user table, if known.
        user_cost: The cost of the published users' lists. By default, that of all users.

    Raises:
        ConfigError: If the estimate exceeds the budget. The message lists relevant settings.
    """
    fit_estimates = []
    for member_class in plan.member_classes:
        name = member_class.name
        bytes_by_key = member_class.memory(size, plan.settings[name])
        fit_estimates.append({f"models.{name}.{key}": count for key, count in bytes_by_key.items()})
    estimates = _estimate_base_bytes(run, size, table_user_count, user_cost)
    estimates |= _estimate_shelf_bytes(run, shelf_key_counts or {})
    required_bytes = sum(estimates.values()) + max(sum(fit.values()) for fit in fit_estimates)
    budget_bytes = _get_budget_bytes(run)
    if required_bytes <= budget_bytes:
        return
    for estimate in fit_estimates:
        estimates |= estimate
    largest = sorted(estimates, key=estimates.__getitem__, reverse=True)
    breakdown = "; ".join(f"{name} ({estimates[name] / 1e9:.1f} GB)" for name in largest)
    raise ConfigError(
        f"This run needs about {required_bytes / 1e9:.1f} GB of memory and may use "
        f"{budget_bytes / 1e9:.1f} GB. What governs the need: {breakdown}.",
        hint="Change one of those, leave a model out of models.use, or raise compute.memory_gb.",
    )


def compute_user_cost(size: Size, table_user_count: int) -> float:
    """Return an upper bound on the cost of all users' lists, in the unit of `SHARD_USERS`."""
    return size.users + NO_EVENTS_COST * table_user_count


def estimate_fit_memory_fraction(run: Run, size: Size, job: FitJob) -> float:
    """Return the fraction of this process's available memory that `job` requires."""
    return sum(job.member_class.memory(size, job.settings).values()) / _get_available_bytes(
        run, size
    )


def estimate_fold_memory_fraction(run: Run, size: Size) -> float:
    """Return the fraction of this process's available memory that a fold of `size` requires."""
    return _estimate_fold_bytes(size) / _get_available_bytes(run, size)


def _get_available_bytes(run: Run, size: Size) -> float:
    current_limits = limits.current_limits.get(None)
    worker_limit_bytes = current_limits.memory_limit_bytes if current_limits else None
    budget_bytes = min(_get_budget_bytes(run), worker_limit_bytes or math.inf)
    return max(budget_bytes - sum(_estimate_base_bytes(run, size).values()), 1)


def _estimate_fold_bytes(size: Size) -> float:
    return _BYTES_PER_EVENT * size.events + _BYTES_PER_ITEM * size.items


def _estimate_base_bytes(
    run: Run, size: Size, table_user_count: int = 0, user_cost: float | None = None
) -> dict[str, float]:
    """Estimate the bytes that `run` requires excluding fits, keyed by the relevant setting."""
    total_length = sum(rules.length for rules in run.config.all_lists.values())
    if user_cost is None:
        user_cost = compute_user_cost(size, table_user_count)
    shard_cost = min(user_cost, SHARD_USERS)
    estimates = {
        "logs.where, to keep fewer events": _LIBRARY_BYTES + _estimate_fold_bytes(size),
        "lists.length": _BYTES_PER_LIST_ROW * shard_cost * total_length,
    }
    if table_user_count:
        label = f"the user table, with {table_user_count:,} users"
        estimates[label] = _BYTES_PER_TABLE_USER * table_user_count
    return estimates


def _estimate_shelf_bytes(run: Run, key_counts: Mapping[str, int]) -> dict[str, float]:
    """Return the bytes of each shelf's stored scores and of one shard of its rows."""
    estimates = {}
    for name, key_count in key_counts.items():
        shelf = run.config.shelves[name]
        row_count = min(key_count * shelf.length, SHARD_ROWS)
        score_count = key_count * _estimate_scores_per_key(shelf)
        label = f"shelves.{name}, with {key_count:,} {'groups' if shelf.by else 'items'}"
        estimates[label] = _BYTES_PER_LIST_ROW * row_count + _BYTES_PER_SHELF_SCORE * score_count
    return estimates


def _estimate_scores_per_key(shelf: lists.ShelfConfig) -> int:
    minimum = SHELF_CLASSES[shelf.kind].scores_per_key
    if not minimum:
        return 0
    if any(getattr(shelf, key) for key in ("boost", *lists.RERANKING_KEYS)):
        return max(minimum, _MAX_DEPTH_FACTOR * shelf.length)
    return max(minimum, shelf.length)


def _get_budget_bytes(run: Run) -> float:
    """Return `compute.memory_gb` in bytes, or else the machine's or the cgroup's memory limit."""
    if run.config.compute.memory_gb:
        return run.config.compute.memory_gb * 1e9
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(physical_bytes, *read_cgroup_limits(Path("/")))


def read_cgroup_limits(root: Path) -> list[float]:
    """Return infinity, and the memory limits in bytes of this process's cgroup and its ancestors.

    A container, systemd or Slurm may set a limit at any level of the hierarchy.

    Args:
        root: The directory that contains `proc` and `sys`.
    """
    byte_limits = [math.inf]
    listing_path = root / "proc/self/cgroup"
    if not listing_path.is_file():
        return byte_limits
    for line in listing_path.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        group_path = Path(group.lstrip("/"))
        for directory in (group_path, *group_path.parents):
            for file_name in _CGROUP_LIMIT_FILES.get(controllers, ()):
                path = root / "sys/fs/cgroup" / controllers / directory / file_name
                text = path.read_text().strip() if path.is_file() else ""
                if text.isdigit():
                    byte_limits.append(int(text))
    return byte_limits
