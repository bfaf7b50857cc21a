from types import SimpleNamespace

import pytest

from nightrec.recmodels.members.registry import BUILT_IN, sort_for_training
from nightrec.schemas import ConfigError


def build_classes(**needs_by_name):
    return {
        name: SimpleNamespace(needs=needs, role="ranker" if name == "ranker" else "generator")
        for name, needs in needs_by_name.items()
    }


def test_built_in_members_are_trained_in_their_declared_order():
    classes = {member_class.name: member_class for member_class in BUILT_IN}
    assert list(sort_for_training(classes).values()) == BUILT_IN


def test_dependency_is_sorted_directly_before_its_first_dependent():
    classes = build_classes(a=("c",), b=(), c=())
    assert list(sort_for_training(classes)) == ["c", "a", "b"]


def test_rankers_are_sorted_last_regardless_of_registration_order():
    classes = build_classes(a=(), ranker=(), b=("a",))
    assert list(sort_for_training(classes)) == ["a", "b", "ranker"]


def test_missing_dependency_raises_config_error():
    with pytest.raises(ConfigError, match="`a` needs `b`, which is not installed"):
        sort_for_training(build_classes(a=("b",)))


def test_dependency_cycle_raises_config_error_with_the_cycle_path():
    with pytest.raises(ConfigError, match="a -> b -> c -> a"):
        sort_for_training(build_classes(a=("b",), b=("c",), c=("a",)))
