"""Training data structures: the event log, and the fold that is built for each cutoff.

This package is a public import path for the authors of members and shelves. Ids are text, and
arrays refer to users and items by their index in a sorted vocabulary. Times are in epoch days, that
is, fractional days since 1970-01-01 UTC.
"""

from nightrec.recmodels.data.catalogue import AttributeTables, Catalogue
from nightrec.recmodels.data.codec import PerUser
from nightrec.recmodels.data.event_log import EventLog, from_epoch_days, to_epoch_days
from nightrec.recmodels.data.fold import Fold
from nightrec.recmodels.data.sessions import Sessions
from nightrec.recmodels.data.trends import HALF_LIVES, Trends
from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.data.vocabulary import (
    UNKNOWN,
    gather_with_fill,
    lookup_indices,
    to_id_series,
)
from nightrec.recmodels.data.windows import Stage, Window
