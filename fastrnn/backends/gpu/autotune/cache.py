"""Findings on disk, for each model of card and each build of the kernels.

An entry is one small file, replaced atomically. One that cannot be read or written is as good as
absent.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from fastrnn.backends.gpu import catalog
from fastrnn.calls import Problem


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:32]


@functools.cache
def _build() -> str:
    """Changes with torch, Triton, cuDNN, the kernels and the code that drives them."""
    parts = [torch.__version__, torch.version.cuda, torch.backends.cudnn.version()]
    with contextlib.suppress(ImportError):
        parts.append(importlib.metadata.version("triton"))
    package, folders = Path(__file__).parents[3], ("cells", "calls", "backends", "ops")
    files = sorted(file for name in folders for file in (package / name).rglob("*.py"))
    compiled = importlib.util.find_spec("fastrnn._cuda")
    if compiled is not None and compiled.origin is not None:
        files.append(Path(compiled.origin))
    return repr([*parts, *(_digest(file.read_bytes()) for file in files)])


def path(problem: Problem, backend: str) -> Path:
    root = os.environ.get("FASTRNN_CACHE_DIR") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fastrnn"
    )
    folder = _digest(repr(catalog.card(problem.device)) + _build())
    kind = problem._replace(device=torch.device("cuda"))  # cards of one model share an entry
    return Path(os.path.expanduser(root), folder, f"{backend}-{_digest(repr(kind))}.json")


def read(file: Path) -> Any:
    """Return what was written, or None."""
    try:
        entry = json.loads(file.read_text(encoding="utf-8"))
        return entry["value"] if entry["digest"] == _digest(json.dumps(entry["value"])) else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def write(file: Path, value: object) -> None:
    text = json.dumps({"value": value, "digest": _digest(json.dumps(value))})
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, file.name)
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)
