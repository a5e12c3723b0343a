"""The rules of docs/design.md."""

import ast
import re

import pytest

from tests.support import ROOT

SOURCES = {str(f.relative_to(ROOT)): f.read_text() for f in (ROOT / "fastrnn").rglob("*.py")}
ORDER = ["cells", "calls", "backends", "ops", "functional", "nn", "models", "training", "cli"]
CHILD = ("autotune/worker.py", "autotune/sample.py")


def test_private_torch_names_are_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\._(flat_weights|parameters|modules)\b")
    assert [name for name, text in SOURCES.items() if private.search(text)] == [
        "fastrnn/_torch_compat.py"
    ]


@pytest.mark.parametrize("layer", ORDER[:-1])
def test_imports_run_one_way(layer):
    above = {f"fastrnn.{name}" for name in ORDER[ORDER.index(layer) + 1 :]}
    for name, text in SOURCES.items():
        if name.startswith(f"fastrnn/{layer}") and not name.endswith(CHILD):
            nodes = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.ImportFrom)]
            paths = (f"{node.module}.{alias.name}" for node in nodes for alias in node.names)
            assert not above & {".".join(path.split(".")[:2]) for path in paths}, name
