"""Tests that pointer messages specify a command or a deployment, depending on the renderer."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from nightrec.schemas import ConfigError
from nightrec.schemas.hints import FormHintRenderer, HintRenderer
from nightrec.schemas.pointer import Pointer, PointerChange
from nightrec.tasks.store import pointer

PINNED_POINTER = Pointer.from_change(
    PointerChange(
        id="000002-abcdef",
        time=datetime(2026, 1, 2, tzinfo=UTC),
        action="rollback",
        release="2026-01-01-aa",
        previous="2026-01-02-bb",
    )
)
UNPIN_HINTS = [
    (HintRenderer(), "`nightrec rollback CONFIG --unpin`"),
    (FormHintRenderer(), "the rollback deployment with the field `unpin` ticked"),
]


@pytest.mark.parametrize(("renderer", "expected_hint"), UNPIN_HINTS)
def test_description_of_a_pinned_pointer_uses_the_renderer(renderer, expected_hint):
    assert expected_hint in pointer.describe_pointer(PINNED_POINTER, renderer)


@pytest.mark.parametrize(("renderer", "expected_hint"), UNPIN_HINTS)
def test_promotion_blocker_of_a_pinned_pointer_uses_the_renderer(renderer, expected_hint):
    manifest = SimpleNamespace(id="2026-01-03-cc")
    assert expected_hint in pointer.get_promotion_blocker(PINNED_POINTER, manifest, renderer)


def test_missing_pointer_error_has_a_template_hint(project):
    with pytest.raises(ConfigError, match="`nightrec run CONFIG`") as raised:
        pointer.require_pointer(project.store)
    assert "the nightly deployment" in raised.value.format_message(FormHintRenderer())
