import json

import pytest

import workbench as wb


@pytest.fixture
def read(tmp_path):
    def read(content, name="shapes.csv", **options):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return wb.read_shapes(tmp_path / name, **options)

    return read
