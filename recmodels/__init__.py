"""The recommendation models, with their training, ranking, evaluation and serving.

Each exported name is imported lazily, so that using `SLIM` does not import torch.
"""

lazy from nightrec.recmodels.algorithms.dual_gcn.model import DualGCN
lazy from nightrec.recmodels.algorithms.gcfm.model import GCFM
lazy from nightrec.recmodels.algorithms.graph_bo.sampler import GraphBOSampler
lazy from nightrec.recmodels.algorithms.rating_stack.model import RatingStack
lazy from nightrec.recmodels.algorithms.slim.model import SLIM
lazy from nightrec.recmodels.kernels.compute import Compute
lazy from nightrec.recmodels.serving.recommender import Recommender

__all__ = ["GCFM", "SLIM", "Compute", "DualGCN", "GraphBOSampler", "RatingStack", "Recommender"]
