"""Tests of hint rendering for each interface, and of the errors that contain hints."""

import pickle  # noqa: TID251 (Dask and process pools pickle errors; nothing is stored this way.)

import pytest

from nightrec.schemas import errors
from nightrec.schemas.hints import (
    Command,
    ConfigKey,
    FormHintRenderer,
    HintRenderer,
    InitHintRenderer,
    Option,
)

BACKFILL = Command("backfill", Option("first", "2026-01-01"), Option("last", "2026-01-02"))
HINT = t"Run {BACKFILL} with {Option('force')}, or set {ConfigKey('logs.encoding')}."


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (Option("force"), "--force"),
        (Option("as_of", "latest"), "--as-of latest"),
        (Option("trials", 0), "--trials 0"),
        (Command("run"), "`nightrec run CONFIG`"),
        (BACKFILL, "`nightrec backfill CONFIG --from 2026-01-01 --to 2026-01-02`"),
        (ConfigKey("logs.time_format"), "`logs.time_format`"),
    ],
)
def test_command_line_renderer_uses_flags_and_commands(field, expected):
    assert HintRenderer().render(t"{field}") == expected


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        (Option("force"), "the field `force` ticked"),
        (Option("as_of", "latest"), "the field `as_of` set to latest"),
        (Command("run"), "the nightly deployment"),
        (
            BACKFILL,
            "the backfill deployment with the field `first` set to 2026-01-01 and the field "
            "`last` set to 2026-01-02",
        ),
        (ConfigKey("logs.time_format"), "`logs.time_format`"),
    ],
)
def test_form_renderer_uses_form_fields_and_deployments(field, expected):
    assert FormHintRenderer().render(t"{field}") == expected


def test_form_renderer_uses_the_command_line_for_a_command_without_a_deployment():
    rendered = FormHintRenderer("/etc/shop.toml").render(t"{Command('verify', Option('repair'))}")
    assert rendered == "`nightrec verify /etc/shop.toml --repair`"


def test_init_renderer_replaces_a_config_key_by_its_option():
    assert InitHintRenderer().render(t"{ConfigKey('logs.time_format')}") == "--time-format"


def test_plain_string_is_not_rewritten():
    assert FormHintRenderer().render("Add --force {now}.") == "Add --force {now}."


def test_renderer_applies_conversions_and_format_specs_to_plain_fields():
    assert HintRenderer().render(t"{1234:,} rows of {'a'!r}") == "1,234 rows of 'a'"


def test_nested_template_uses_the_same_renderer():
    inner_hint = t"with {Option('force')}"
    assert FormHintRenderer().render(t"Run {inner_hint}.") == "Run with the field `force` ticked."


def test_error_text_joins_the_message_the_hint_and_the_addendum():
    error = errors.DataError("It failed.", hint=t"Add {Option('force')}.")
    error.addendum = "No alert was sent."
    assert str(error) == "It failed. Add --force. No alert was sent."


@pytest.mark.parametrize("renderer", [HintRenderer(), FormHintRenderer(), InitHintRenderer()])
@pytest.mark.parametrize(
    "error",
    [
        errors.ConfigError("It failed.", hint=HINT),
        errors.MissingColumnError("It failed.", hint=HINT),
        errors.StoreError("It failed.", hint=HINT),
        errors.UnfinishedError("It failed.", hint=HINT),
        errors.CorruptDataError("ledger.json is damaged"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_pickle_round_trip_preserves_the_template_hint(error, renderer):
    error.addendum = "The live release is unchanged."
    unpickled = pickle.loads(pickle.dumps(error))
    assert type(unpickled) is type(error)
    assert unpickled.format_message(renderer) == error.format_message(renderer)


def test_pickle_round_trip_preserves_the_attributes_of_refused_error():
    unpickled = pickle.loads(pickle.dumps(errors.RefusedError("Refused.", result=[1])))
    assert unpickled.result == [1]
    assert unpickled.exit_code == 4
