from dataclasses import dataclass

import pytest

from nightrec.recmodels.members.persistence import Persistent
from nightrec.schemas import ConfigError


@dataclass(frozen=True)
class Statistics:
    mean: float


class Model(Persistent):
    item_count: int
    statistics: Statistics

    name = "model"
    version = 4
    renamed_fields = {3: {"n": "size"}, 4: {"size": "item_count", "statistics.average": "mean"}}


@pytest.mark.parametrize(
    ("version", "fields"),
    [
        (2, {"n": 3, "statistics": {"average": 0.5}}),
        (3, {"size": 3, "statistics": {"average": 0.5}}),
        (4, {"item_count": 3, "statistics": {"mean": 0.5}}),
    ],
)
def test_load_applies_the_renames_of_each_later_version(version, fields):
    model = Model.load(fields, version)

    assert model.item_count == 3
    assert model.statistics == Statistics(mean=0.5)


def test_load_does_not_modify_the_stored_fields():
    fields = {"n": 3, "statistics": {"average": 0.5}}

    Model.load(fields, 2)

    assert fields == {"n": 3, "statistics": {"average": 0.5}}


@pytest.mark.parametrize("version", [1, 5])
def test_load_rejects_a_version_with_no_migration(version):
    with pytest.raises(ConfigError, match=f"version {version} of `model`, but version 4"):
        Model.load({}, version)
