"""Generate docs/api.md from the public names' signatures and Google-style docstrings.

Run `python -m harness.api_reference`. The source is parsed with griffe, and is not imported.
"""

import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
MAX_SIGNATURE_WIDTH = 96

# `ruff format` also rewrites the Python blocks of Markdown files, unless they opt out.
INTRODUCTION = """# API reference

<!-- fmt: off -->

These are nightrec's public Python names. [From Python](python.md) shows how to use the models, and
[Development](development.md) shows how to write a plugin. `python -m harness.api_reference`
generates this page from the docstrings.

A flow's signature shows the Prefect `State` that its function ends with. Calling the flow returns
that state's result or raises its error, unless you pass `return_state=True`."""

# The paths in each section, relative to `nightrec`. A module path expands to its exports.
SECTIONS = {
    "Models": ["recmodels", "recmodels.serving.explanation.Explanation"],
    "Flows": [
        f"flows.{name}.{name}" for name in ("nightly", "tune", "backfill", "rollback", "refilter")
    ],
    "Errors": ["schemas.errors"],
    "Plugin API: members": ["recmodels.members", "schemas.Section"],
    "Plugin API: data": ["recmodels.data"],
    "Plugin API: kernels": ["recmodels.kernels"],
}


def render_page() -> str:
    """Return the Markdown of docs/api.md."""
    package = load_package()
    contents = []
    blocks = []
    rendered_paths = set()
    for title, paths in SECTIONS.items():
        exports = [export for path in paths for export in find_exports(package, path)]
        links = ", ".join(f"[`{export.name}`](#{export.name.lower()})" for export in exports)
        contents.append(f"| {title} | {links} |")
        blocks.append(f"## {title}")
        for export in exports:
            if export.canonical_path not in rendered_paths:  # Two packages may export one name.
                rendered_paths.add(export.canonical_path)
                blocks.extend(render_export(export))
    table = "\n".join(["| Section | Names |", "|---|---|", *contents])
    return "\n\n".join([INTRODUCTION, table, *filter(None, blocks)]) + "\n"


def load_package() -> griffe.Module:
    """Parse the source in its installed layout, in which `nightrec` is the parent package."""
    with tempfile.TemporaryDirectory() as search_directory:
        package_directory = Path(search_directory) / "nightrec"
        package_directory.mkdir()
        (package_directory / "__init__.py").touch()
        for name in ("flows", "recmodels", "schemas"):
            (package_directory / name).symlink_to(ROOT / name)
        return griffe.load("nightrec", search_paths=[search_directory], allow_inspection=False)


def find_exports(package: griffe.Module, path: str) -> list[griffe.Object | griffe.Alias]:
    """Return the object at `path` in `package`, or the exports of the module at `path`.

    A module exports its `__all__`. Without `__all__`, a package exports the names imported from
    nightrec, and any other module exports the classes defined in that module.
    """
    target = package[path]
    if not target.is_module:
        return [target]
    if target.exports:
        return [target[str(name)] for name in target.exports]
    members = [member for name, member in target.members.items() if not name.startswith("_")]
    if target.is_init_module:
        return [m for m in members if m.is_alias and m.target_path.startswith("nightrec.")]
    return [member for member in members if not member.is_alias and member.is_class]


def render_export(export: griffe.Object | griffe.Alias) -> Iterator[str]:
    """Yield the Markdown blocks of one exported name, including a class's public members."""
    target = export.final_target if export.is_alias else export
    yield f"### `{export.name}`"
    yield f"Import it from `{export.parent.path}`."
    yield from render_object(target)
    if not target.is_class:
        return
    for name, member in target.members.items():
        is_callable = not member.is_alias and (member.is_function or "property" in member.labels)
        if is_callable and not name.startswith("_"):
            yield f"#### `{export.name}.{name}`"
            yield from render_object(member)


def render_object(target: griffe.Object) -> Iterator[str]:
    """Yield the declaration and the docstring of a class, function, constant or type alias."""
    yield f"```python\n{format_declaration(target)}\n```"
    yield from render_docstring(target)
    if target.is_class and "__init__" in target.members:
        yield from render_docstring(target["__init__"])


def format_declaration(target: griffe.Object) -> str:
    """Return the source form of `target` without its body. A class shows its public fields."""
    if target.is_function:
        return format_function(target)
    if "property" in target.labels:
        return f"@property\ndef {target.name}(self) -> {target.annotation}"
    if target.is_type_alias:
        return f"type {target.name} = {target.value}"
    if not target.is_class:
        return format_attribute(target)

    bases = f"({', '.join(map(str, target.bases))})" if target.bases else ""
    lines = []
    for name, member in target.members.items():
        if member.is_alias:
            continue
        # Skip the constructor that griffe synthesizes for a dataclass, which has line number 0.
        if name == "__init__" and member.lineno:
            lines.extend(format_function(member).splitlines())
        elif not name.startswith("_") and is_field(member):
            lines.append(format_attribute(member))
    header = f"class {target.name}{bases}{':' if lines else ''}"
    return "\n    ".join([header, *lines])


def is_field(member: griffe.Object) -> bool:
    """Return whether `member` is a variable that is declared in its class's body."""
    if not member.is_attribute or "property" in member.labels:
        return False
    methods = (other for other in member.parent.members.values() if other.is_function)
    return not any(method.lineno <= member.lineno <= (method.endlineno or 0) for method in methods)


def format_attribute(attribute: griffe.Attribute) -> str:
    """Format `attribute` as `name: annotation = value`, omitting absent parts."""
    annotation = ""
    if attribute.annotation:
        is_class_variable = attribute.labels == {"class-attribute"}  # griffe strips ClassVar.
        annotation = (
            f": ClassVar[{attribute.annotation}]"
            if is_class_variable
            else f": {attribute.annotation}"
        )
    value = f" = {attribute.value}" if attribute.value else ""
    return f"{attribute.name}{annotation}{value}"


def format_function(function: griffe.Function) -> str:
    """Return the signature of `function`, with one parameter per line on line overflow."""
    prefixes = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    parameters = []
    for parameter in function.parameters:
        is_keyword_only = parameter.kind is griffe.ParameterKind.keyword_only
        if is_keyword_only and not any(text.startswith("*") for text in parameters):
            parameters.append("*")
        text = prefixes.get(parameter.kind, "") + parameter.name
        if parameter.annotation:
            text += f": {parameter.annotation}"
        if parameter.default and parameter.kind not in prefixes:
            text += f" = {parameter.default}"
        parameters.append(text)

    labels = ("classmethod", "staticmethod", "abstractmethod")
    decorators = "".join(f"@{label}\n" for label in labels if label in function.labels)
    returns = f" -> {function.returns}" if function.returns else ""
    signature = f"def {function.name}({', '.join(parameters)}){returns}"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        parameter_lines = "".join(f"    {text},\n" for text in parameters)
        signature = f"def {function.name}(\n{parameter_lines}){returns}"
    return decorators + signature


def render_docstring(target: griffe.Object) -> Iterator[str]:
    """Yield the docstring's paragraphs, with each Google-style section as a Markdown list."""
    if not target.docstring:
        return
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in target.docstring.parse("google", **options):
        if section.kind is griffe.DocstringSectionKind.text:
            yield section.value
        elif section.kind is griffe.DocstringSectionKind.admonition:
            yield f"**{section.title}:** {section.value.description}"
        elif section.kind is griffe.DocstringSectionKind.examples:
            for kind, text in section.value:
                yield (
                    text if kind is griffe.DocstringSectionKind.text else f"```python\n{text}\n```"
                )
        else:
            yield f"**{section.kind.value.capitalize()}**"
            yield "\n".join(format_entry(entry) for entry in section.value)


def format_entry(entry: griffe.DocstringElement) -> str:
    """Format `entry`, a parameter, attribute, exception or return value, as a list item."""
    label = entry.annotation if isinstance(entry, griffe.DocstringRaise) else entry.name
    description = textwrap.indent(entry.description, "  ").strip()
    return f"- `{label}`: {description}" if label else f"- {description}"


if __name__ == "__main__":
    PAGE.write_text(render_page())
