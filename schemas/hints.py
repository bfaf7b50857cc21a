"""Hints: remediation advice for an error or an outcome, rendered for the user's interface.

A hint is a string, or a template string whose fields may be an `Option`, a `Command` or a
`ConfigKey`:

    t"To publish it anyway, run again with {Option('promote', 'force')}."

On the command line the `Option` renders as `--promote force`. In a run started from the Prefect UI,
the `Option` renders as the corresponding form field.
"""

from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert

type Hint = str | Template

# Flow parameters whose command-line option has another name.
_FLAG_NAMES = {"first": "from", "last": "to"}
_DEPLOYMENT_NAMES = {
    "run": "nightly",
    "export": "nightly",  # Every nightly run brings the exports up to date.
    "tune": "tune",
    "backfill": "backfill",
    "rollback": "rollback",
    "refilter": "refilter",
}


@dataclass(frozen=True)
class Option:
    """A parameter of a command or a flow.

    Attributes:
        name: The flow's parameter name, such as `as_of`.
        value: The parameter's value. None for a flag.
    """

    name: str
    value: object = None


class Command:
    """A command that takes the config, such as `Command("rollback", Option("unpin"))`."""

    def __init__(self, name: str, *options: Option) -> None:
        self.name = name
        self.options = options


@dataclass(frozen=True)
class ConfigKey:
    """A key of the config that `nightrec init` also takes as an option, such as `logs.encoding`."""

    name: str


@dataclass(frozen=True)
class HintRenderer:
    """Renders hints for the command line. Subclasses target other user interfaces.

    Attributes:
        config_path: The text to render as a command's config argument.
    """

    config_path: str = "CONFIG"

    def render(self, hint: Hint) -> str:
        """Render `hint` as text, formatting each template field for this interface."""
        if isinstance(hint, str):
            return hint
        return "".join(part if isinstance(part, str) else self._render_field(part) for part in hint)

    def render_option(self, option: Option) -> str:
        """Render `option` as a command-line flag, in a phrase that can follow the word "with"."""
        flag = _FLAG_NAMES.get(option.name, option.name.replace("_", "-"))
        return f"--{flag}" if option.value is None else f"--{flag} {option.value}"

    def render_command(self, command: Command) -> str:
        """Render `command` as a command line, in a phrase that can follow a verb such as "run"."""
        options = (HintRenderer.render_option(self, option) for option in command.options)
        return f"`{' '.join(['nightrec', command.name, self.config_path, *options])}`"

    def render_config_key(self, key: ConfigKey) -> str:
        """Render `key` as its dotted name in the config."""
        return f"`{key.name}`"

    def _render_field(self, field: Interpolation) -> str:
        match field.value:
            case Option():
                return self.render_option(field.value)
            case Command():
                return self.render_command(field.value)
            case ConfigKey():
                return self.render_config_key(field.value)
            case Template():
                return self.render(field.value)
        return format(convert(field.value, field.conversion), field.format_spec)


class FormHintRenderer(HintRenderer):
    """Renders hints for a run that was started from a form of the Prefect UI."""

    def render_option(self, option: Option) -> str:
        """Render `option` as a form field and its value."""
        if option.value is None:
            return f"the field `{option.name}` ticked"
        return f"the field `{option.name}` set to {option.value}"

    def render_command(self, command: Command) -> str:
        """Render `command` as the equivalent deployment if any, otherwise as a command line."""
        if command.name not in _DEPLOYMENT_NAMES:
            return super().render_command(command)
        text = f"the {_DEPLOYMENT_NAMES[command.name]} deployment"
        if command.options:
            text += f" with {' and '.join(map(self.render_option, command.options))}"
        return text


class InitHintRenderer(HintRenderer):
    """Renders hints for `nightrec init`, which has no config yet and takes options instead."""

    def render_config_key(self, key: ConfigKey) -> str:
        """Render `key` as the equivalent option of `nightrec init`."""
        return self.render_option(Option(key.name.rpartition(".")[2]))
