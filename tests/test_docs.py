import re
from pathlib import Path

import pytest

from tests.support.cells import Notebook

DOCS = Path(__file__).parents[1] / "docs"


PAGES = ["checkpoints", "cpu", "formats", "interface", "models", "own-kernels", "precision", "weight-only", "workloads"]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(page):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    Notebook("\n".join(examples))
