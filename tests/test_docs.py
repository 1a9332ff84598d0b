import inspect
import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import workbench as wb
from tests.support.cells import Notebook
from tests.support.models import first_blocks
from workbench.models.texts import USUAL_MODEL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem.startswith(("from-a", "models"))))
        for page in filter(examples_of, PAGES)
    ],
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(examples_of(page))
    Notebook(code.replace(USUAL_MODEL, first_blocks(tmp_path / "model")) if USUAL_MODEL in code else code)


def public_functions():
    found = {name: getattr(wb, name) for name in wb.__all__ if name != "explore" or find_spec("anywidget")}
    for name, module in [*found.items()]:
        found |= {f"{name}.{inner}": getattr(module, inner) for inner in getattr(module, "__all__", ())}
    return {name: each for name, each in found.items() if inspect.isfunction(each)}


def test_each_public_function_s_help_names_all_its_optional_arguments():
    unexplained = [
        f"{name}: {argument}"
        for name, function in public_functions().items()
        for argument, parameter in inspect.signature(function).parameters.items()
        if not argument.startswith("_")  # Triton passes these
        if not function.__doc__ or (parameter.default is not parameter.empty and argument not in function.__doc__)
    ]
    assert not unexplained


def test_the_readme_lists_every_page_and_the_index_every_notebook_by_its_question():
    readme, index = ((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/notebooks.md"))
    assert all(f"(docs/{page.name})" in readme for page in (ROOT / "docs").glob("*.md"))
    for path in (ROOT / "notebooks").glob("*.ipynb"):
        title = "".join(json.loads(path.read_text(encoding="utf-8"))["cells"][0]["source"]).splitlines()[0]
        assert f"[{title.removeprefix('# ')}](../notebooks/{path.name})" in index


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_its_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
