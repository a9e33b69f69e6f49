"""Writes the API reference, docs/api/, from the docstrings. It imports none of the package.

python docs/generate_reference.py
"""

import collections
import re
import shutil
import tempfile
import textwrap
import tomllib
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs" / "api"

# Each package has a page of the names that it exports, and of these names in its modules.
PAGES = {
    "jmemlayer": [],
    "jmemlayer.linen": ["MemoryLayer", "HashEmbedding", "value_and_grad", "committing"],
    "jmemlayer.serving": [
        "id_rules.parse_ids",
        "inspection.inspect",
        "saved_model.export_saved_model",
    ],
    "jmemlayer.serving.server": [],
    "jmemlayer.deltas": [],
    "jmemlayer.trainers": [
        "train.train",
        "config.Data",
        "labels.parse_labels",
        "replay.compare.compare",
        "synthetic.Feed",
    ],
}
_NOTICE = "<!-- Generated from the docstrings by docs/generate_reference.py. -->"
_WIDTH = 96


def load() -> griffe.Module:
    """Parses the source, laid out as it is installed: griffe cannot follow `package-dir`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    with tempfile.TemporaryDirectory() as tree:
        for package, folder in project["tool"]["setuptools"]["package-dir"].items():
            shutil.copytree(ROOT / folder, Path(tree, *package.split(".")), dirs_exist_ok=True)
        return griffe.load(
            "jmemlayer", search_paths=[tree], allow_inspection=False, try_relative_path=False
        )


def public_names(root: griffe.Module, page: str) -> dict[str, griffe.Object]:
    """What a page documents, each class followed by its methods and properties."""
    module = root.modules_collection[page]
    exported = re.findall(r"import (\w+) as \1\b", module.source)
    found = {}
    for name in [*sorted(exported, key=str.lower), *PAGES[page]]:
        found[name] = thing = module[name].final_target if module[name].is_alias else module[name]
        if thing.is_class:
            found |= {f"{name}.{member.name}": member for member in _members(thing)}
    return found


def _members(cls: griffe.Class) -> Iterator[griffe.Object]:
    """Its methods and properties, except those whose docstrings begin with "Internal"."""
    for name, member in {**cls.members, **cls.inherited_members}.items():
        member = member.final_target if member.is_alias else member
        public = name == "__call__" or not name.startswith("_")
        internal = member.docstring and member.docstring.value.startswith("Internal")
        if public and not internal and (member.is_function or "property" in member.labels):
            yield member


def _sections(thing: griffe.Object) -> list[griffe.DocstringSection]:
    if not thing.docstring:
        return []
    # One text for a result, and not a list of named ones.
    single = {"returns_multiple_items": False, "returns_named_value": False}
    return thing.docstring.parse("google", warnings=False, **single)


def _parameters(thing: griffe.Object) -> list[griffe.Parameter]:
    if not (thing.is_class or thing.is_function):
        return []
    return [each for each in thing.parameters if each.name not in ("self", "cls")]


def _signature(name: str, thing: griffe.Object) -> str:
    if thing.is_attribute or thing.is_type_alias:
        return ""
    if thing.is_class and (fields := _fields(thing)):
        return "\n".join([f"class {name}:", *fields])
    parts, starred = [], False
    for each in _parameters(thing):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not starred:
            parts.append("*")
        starred |= bool(stars) or each.kind.value == "keyword-only"
        default = "" if stars or each.default is None else f"={each.default}"
        parts.append(stars + each.name + default)
    if thing.is_class and not parts:
        return ""
    call = f"{name}({', '.join(parts)})"
    return textwrap.fill(call, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _fields(cls: griffe.Class) -> list[str]:
    """The lines that declare a dataclass's or a named tuple's fields, with their comments."""
    return [
        textwrap.indent(member.source, "    ")
        for name, member in cls.members.items()
        if member.is_attribute and "property" not in member.labels and not name.startswith("_")
        if re.match(rf"{name}:", member.source)
    ]


def _text(text: str) -> str:
    """Markdown, with each doctest in a code block."""
    return re.sub(
        r"^ *>>> .*(?:\n.+)*",
        lambda doctest: f"```pycon\n{textwrap.dedent(doctest[0])}\n```",
        text,
        flags=re.MULTILINE,
    )


def _markdown(section: griffe.DocstringSection) -> str:
    def line(description: str) -> str:
        return " ".join(description.split())

    match section.kind.value:
        case "text":
            return _text(section.value)
        case "examples":
            return "\n\n".join(_text(text) for _, text in section.value)
        case "admonition":  # Any other heading, such as "Example:".
            return f"**{section.title}**\n\n{_text(section.value.contents)}"
        case "parameters" | "attributes":
            title = "Arguments" if section.kind.value == "parameters" else "Attributes"
            items = (f"- `{each.name}`: {line(each.description)}" for each in section.value)
            return f"**{title}**\n\n" + "\n".join(items)
        case "raises" | "warns":
            items = (f"- `{each.annotation}`: {line(each.description)}" for each in section.value)
            return f"**{section.kind.value.title()}**\n\n" + "\n".join(items)
        case "returns" | "yields":
            return f"**{section.kind.value.title()}** {line(section.value[0].description)}"
    raise NotImplementedError(f"a docstring has a section of the kind {section.kind.value}")


def _page(root: griffe.Module, page: str) -> str:
    names = public_names(root, page)
    top = [name for name, thing in names.items() if thing.parent.is_module]
    links, anchors = [], collections.Counter()
    for name in top:
        anchor = name.replace(".", "").lower()
        repeats = anchors[anchor]  # As for `Int64` and `int64`. GitHub numbers the later ones.
        links.append(f"[`{name}`](#{anchor}{f'-{repeats}' if repeats else ''})")
        anchors[anchor] += 1
    blocks = [_NOTICE, f"# `{page}`", *map(_markdown, _sections(root.modules_collection[page]))]
    blocks.append(",\n".join(links))
    for name, thing in names.items():
        blocks.append(f"{'##' if name in top else '###'} `{name}`")
        if signature := _signature(name.rpartition(".")[2], thing):
            blocks.append(f"```text\n{signature}\n```")
        blocks += map(_markdown, _sections(thing))
    return "\n\n".join(blocks) + "\n"


def pages(root: griffe.Module) -> dict[str, str]:
    """The text of each file of the reference."""
    summaries = (
        f"- [`{page}`]({page}.md): {root.modules_collection[page].docstring.lines[0]}"
        for page in PAGES
    )
    index = f"{_NOTICE}\n\n# API reference\n\n" + "\n".join(summaries) + "\n"
    return {"README.md": index} | {f"{page}.md": _page(root, page) for page in PAGES}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file, text in pages(load()).items():
        (FOLDER / file).write_text(text)
