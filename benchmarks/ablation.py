"""Leave-one-out ablation: the NDCG that the stack loses when it is refitted without a member.

python -m benchmarks.ablation [LOG ...]

Each log is fitted once, as of its last date. The stack is then refitted without GCFM, which gives
GCFM's gain and the reference for the other members. Refitting GCFM for each would cost far more.
"""

import json
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from unittest import mock

import numpy as np
from scipy import stats

from benchmarks.holdout import GAINS
from benchmarks.lists import build_window
from benchmarks.logs import LOGS
from nightrec.recmodels import Compute
from nightrec.recmodels.algorithms.torch_environment import configure_torch_environment
from nightrec.recmodels.members.base import FEATURE_PRODUCING_ROLES
from nightrec.recmodels.members.registry import find_dependents
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.serving import in_memory_training
from nightrec.recmodels.training.fits import fit_member

MAX_USERS = 3000
ONE_THREAD = Compute(1)


@dataclass
class FitRecorder:
    """A replacement for `fit_member` that records the fit times and the last stack's arguments."""

    seconds: Counter = field(default_factory=Counter)
    stack_arguments: tuple = ()

    def __call__(self, job, *arguments, compute):
        fit = fit_member(job, *arguments, compute=compute)
        self.seconds[job.member_class.name] += fit.seconds
        if job.member_class.name == "stack":
            self.stack_arguments = (job, *arguments)
        return fit

    def patch_training(self):
        return mock.patch.object(in_memory_training, "fit_member", self)


def refit_stack_without(recommender, recorder, omitted_names):
    """Return `recommender` with no member in `omitted_names`, and with its stack refitted."""
    job, fold, upstream, *arguments = recorder.stack_arguments
    upstream = {name: fit for name, fit in upstream.items() if name not in omitted_names}
    stack = fit_member(job, fold, upstream, *arguments, compute=ONE_THREAD).member
    members = {name: fit.member for name, fit in upstream.items() if fit.member}
    return replace(recommender, members=members | {"stack": stack}, model=PublishedModel("stack"))


def measure_gains(recommender, recorder, window):
    """Yield a row for each member, with its relative NDCG gain and the seconds of all its fits."""
    step = -(-len(window.truth) // MAX_USERS)
    user_ids = list(window.truth)[::step]

    def score_users(model):
        return window.score_table(model.recommend_many(user_ids, len(GAINS)))[::step]

    def compare_scores(name, ndcg_with, ndcg_without):
        gains = (ndcg_with - ndcg_without) / np.mean(ndcg_without)
        return {
            "Member": name,
            "Gain": float(gains.mean()),
            "Error": float(stats.sem(gains)),
            "Seconds": round(recorder.seconds[name], 1),
        }

    reference = score_users(refit_stack_without(recommender, recorder, {"gcfm"}))
    complete = score_users(replace(recommender, model=PublishedModel("stack")))
    yield compare_scores("gcfm", complete, reference)
    for name, member in recommender.members.items():
        if member.role in FEATURE_PRODUCING_ROLES and name != "trending":  # It pads every list.
            omitted_names = {"gcfm", *find_dependents(name, recommender.members)}
            ablated = refit_stack_without(recommender, recorder, omitted_names)
            yield compare_scores(name, reference, score_users(ablated))


def main(*log_names):
    configure_torch_environment()
    for name in log_names or LOGS:
        log = LOGS[name]
        recorder = FitRecorder()
        with recorder.patch_training():
            recommender = log.fit_recommender(log.dates[-1], compute=ONE_THREAD)
        for row in measure_gains(recommender, recorder, build_window(log, log.dates[-1])):
            print(json.dumps({"Log": name} | row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
