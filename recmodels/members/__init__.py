"""The interface for members, which are the models that the `nightly` flow trains and combines.

A member is a subclass of `Member`, or of the base class for its role:

| Base class | Role |
|---|---|
| `BaselineMember` | Its lists are evaluated, and never published. |
| `GeneratorMember` | It proposes candidates, computes ranker features, and can be published. |
| `FeatureMember` | It only computes ranker features. |
| `Ranker` | It orders the generators' candidates. |
| `ColdStartMember` | It ranks the items that have no interactions. |
| `SessionMember` | It ranks the items for a query with a `history`. |

`Member` combines one interface per responsibility: `Trainable`, `WindowObserver`, `Scorer`,
`Explainer`, `Reportable` and `Persistent`. They document the attributes and methods that a member
can override.

An installed package registers a member in the entry point group `nightrec.members`.
"""

from nightrec.recmodels.kernels.top_k import Pairs
from nightrec.recmodels.members.base import (
    Context,
    Explainer,
    Member,
    Reportable,
    Request,
    Scorer,
    Trainable,
    WindowObserver,
)
from nightrec.recmodels.members.persistence import Persistent, Versioned
from nightrec.recmodels.members.ranker import Ranker
from nightrec.recmodels.members.roles import (
    BaselineMember,
    ColdStartMember,
    FeatureMember,
    GeneratorMember,
    SessionMember,
)
from nightrec.recmodels.members.values import (
    Between,
    Feature,
    IndexMapping,
    MemberExplanation,
    Size,
)
from nightrec.recmodels.rules.reasons import Reasons

__all__ = [
    "BaselineMember",
    "Between",
    "ColdStartMember",
    "Context",
    "Explainer",
    "Feature",
    "FeatureMember",
    "GeneratorMember",
    "IndexMapping",
    "Member",
    "MemberExplanation",
    "Pairs",
    "Persistent",
    "Ranker",
    "Reasons",
    "Reportable",
    "Request",
    "Scorer",
    "SessionMember",
    "Size",
    "Trainable",
    "Versioned",
    "WindowObserver",
]
