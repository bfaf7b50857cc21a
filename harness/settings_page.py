"""Generation of docs/settings.md from the keys' descriptions: `python -m harness.settings_page`."""

import ast
import inspect
import json
from itertools import pairwise
from pathlib import Path
from typing import get_args, get_origin

from nightrec.recmodels.members.registry import BUILT_IN
from nightrec.schemas import Config, Section
from nightrec.schemas.sources import SourceConfig

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
_INTRODUCTION = """# Settings

These are all the keys of a [config](configuration.md). A blank default means that the key is unset.
`python -m harness.settings_page` generates this page from the descriptions in the code."""
_MEMBERS_INTRODUCTION = """## Members

Tuning never changes a setting that the config gives. [Models](models.md) describes each member. The
[Python classes](models.md#from-python) take the same settings as keywords, with their own
defaults."""


def render_page():
    """Return the Markdown of docs/settings.md."""
    blocks = [_INTRODUCTION, *_render_section(Config, "", {}), _MEMBERS_INTRODUCTION]
    blocks += [_render_member(member) for member in BUILT_IN if member.Settings.model_fields]
    return "\n\n".join(blocks) + "\n"


def _render_section(section, path, first_paths):
    """Yield the Markdown blocks of a section and of its subsections.

    Args:
        section: A pydantic model.
        path: The dotted name of `section` in the config.
        first_paths: For each (declaring class, key), the path of the section that documents the
            key. A key that several sections inherit is described only under the first section.
    """
    rows = []
    inherited_keys = {}
    subsections = []
    for key, field in section.model_fields.items():
        first_path = first_paths.setdefault((_list_declaring_classes(section, key)[-1], key), path)
        if first_path != path:
            inherited_keys.setdefault(first_path, []).append(f"`{key}`")
        elif subsection := _find_section_class(field.annotation):
            subsections.append((key, field, subsection))
        else:
            rows.append([f"`{key}`", _format_default(field), _get_description(section, key)])
    if rows:
        yield _format_table(["Key", "Default", "Meaning"], rows)
    for first_path, keys in inherited_keys.items():
        yield f"As under `[{first_path}]`, it takes {', '.join(keys[:-1])} and {keys[-1]}."
    subsections.sort(key=lambda entry: not issubclass(entry[2], SourceConfig))
    for key, field, subsection in subsections:
        container = get_origin(field.annotation)
        name = f"{path}.{key}" if path else key
        if container is dict:
            name += ".NAME"
        yield f"## `[[{name}]]`" if container is tuple else f"## `[{name}]`"
        yield _get_description(section, key)
        yield from _render_section(subsection, name, first_paths)


def _render_member(member_class):
    settings_class = member_class.Settings
    python_fields = settings_class.__base__.model_fields
    header = ["Key", "Default", "Meaning"]
    if python_fields:
        header = ["Key", "Nightly default", "Python default", "Meaning"]
    rows = []
    for key, field in settings_class.model_fields.items():
        row = [f"`{key}`", _format_default(field)]
        if python_fields:
            row.append(_format_default(python_fields[key]) if key in python_fields else "not taken")
        rows.append([*row, _get_description(settings_class, key)])
    return f"### `[models.{member_class.name}]`\n\n{_format_table(header, rows)}"


def _list_declaring_classes(section, key):
    """Return the classes in the MRO of `section` that have the field `key`, in MRO order."""
    return [base for base in section.__mro__ if key in getattr(base, "model_fields", ())]


def _get_description(section, key):
    """Return the first docstring of the field `key` in the MRO of `section`."""
    for base in _list_declaring_classes(section, key):
        if text := _parse_descriptions(base).get(key):
            return " ".join(text.split())
    raise LookupError(f"Describe {section.__name__}.{key} in a string on the line below it.")


def _parse_descriptions(section):
    """Return the attribute docstrings of `section`, by field name.

    The docstrings are parsed here because pydantic's own extraction would slow every command.
    """
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        assignment.target.id: docstring.value.value
        for assignment, docstring in pairwise(definition.body)
        if isinstance(assignment, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    }


def _find_section_class(annotation):
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, Section):
            return candidate
    return None


def _format_default(field):
    if field.is_required():
        return "required"
    return "" if field.default in (None, "", (), {}) else f"`{json.dumps(field.default)}`"


def _format_table(header, rows):
    lines = []
    for cells in (header, ["---"] * len(header), *rows):
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render_page())
