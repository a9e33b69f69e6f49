"""The manual's examples run, its links lead somewhere, and its reference is up to date."""

import collections
import doctest
import importlib
import re
import runpy
import types

import pytest

from support.source import ROOT, module_name, source_files

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
OLD_PAGES = sorted(ROOT.glob("tests/examples/manual_*/*.md"))
PYTHON = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def pages_to_run():
    """Today's pages with examples, and each earlier one unless today's begins with its blocks."""
    blocks = {page: PYTHON.findall(page.read_text()) for page in PAGES + OLD_PAGES}
    yield from (page for page in PAGES if blocks[page])
    for old in OLD_PAGES:
        if all(blocks[page][: len(blocks[old])] != blocks[old] for page in PAGES):
            yield old


@pytest.mark.slow
@each(list(pages_to_run()))
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in PYTHON.finditer(text):
        padded = "\n" * text.count("\n", 0, block.start(1)) + block[1]  # True line numbers.
        exec(compile(padded, str(page), "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("name", [module_name(f) for f in source_files() if ">>>" in f.read_text()])
def test_the_examples_in_docstrings_run(name, tmp_path, monkeypatch):
    module = importlib.import_module(name.removesuffix(".__init__"))
    # doctest would pass over a docstring that a decorator such as `jax.jit` hides, so count them.
    tests = [test for test in doctest.DocTestFinder().find(module) if test.examples]
    prompts = re.findall(r"^ *>>> ", (ROOT / module.__file__).read_text(), re.MULTILINE)
    assert sum(len(test.examples) for test in tests) == len(prompts)
    for test in tests:
        (folder := tmp_path / test.name).mkdir()
        monkeypatch.chdir(folder)
        assert not doctest.DocTestRunner().run(test).failed


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Those that GitHub gives to the page's headings."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / file).resolve() if file else page, anchor


@each(PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/*.md")) - {index, *(file for file, _ in links(index))} == set()


@pytest.fixture(scope="module")
def reference():
    generator = types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/generate_reference.py")))
    return generator, generator.load()


def test_the_reference_is_up_to_date(reference):
    generator, package = reference
    stored = {file.name: file.read_text() for file in generator.FOLDER.iterdir()}
    assert stored == generator.pages(package), "run: python docs/generate_reference.py"


def test_every_public_name_has_a_docstring(reference):
    generator, package = reference
    bare = []
    for page in generator.PAGES:
        names = generator.public_names(package, page)
        assert names.keys() >= set(importlib.import_module(page).__all__)
        bare += [f"{page}.{name}" for name, thing in names.items() if not thing.docstring]
    assert bare == []
