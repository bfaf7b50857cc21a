"""The training plan, and the walk-forward procedure that fits its members at each cutoff."""

from nightrec.recmodels.training.fits import Fit, FitJob, Fits, get_fitted_members
from nightrec.recmodels.training.plan import TrainingPlan
