"""Verdicts and timings on disk, for each card and version.

An entry is one small file, replaced atomically, so writers need no lock. An entry that cannot be
read or written is as good as absent.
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

import torch


def _digest(data: str | bytes) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:32]


@functools.cache
def _version() -> str:
    """Changes with torch, Triton, cuDNN and the kernels themselves."""
    parts = [torch.__version__, torch.version.cuda, torch.backends.cudnn.version()]
    with contextlib.suppress(ImportError):
        parts.append(importlib.metadata.version("triton"))
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    compiled = importlib.util.find_spec("fastrnn._cuda")
    if compiled is not None and compiled.origin is not None:
        files.append(Path(compiled.origin))
    return repr([*parts, *(_digest(file.read_bytes()) for file in files)])


@functools.cache
def _card(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} {card.major}.{card.minor} {card.multi_processor_count}"


def _path(device: torch.device, key: object) -> Path:
    root = os.environ.get("FASTRNN_CACHE_DIR") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastrnn"
    )
    return Path(root, _digest(_card(device) + _version()), _digest(repr(key)) + ".json")


def recall(device: torch.device, key: object) -> object:
    """Return what was remembered under a key with a stable repr, or None."""
    try:
        entry = json.loads(_path(device, key).read_text(encoding="utf-8"))
        intact = entry["digest"] == _digest(repr(key) + json.dumps(entry["value"]))
        return entry["value"] if intact else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def remember(device: torch.device, key: object, value: object) -> None:
    digest = _digest(repr(key) + json.dumps(value))
    text = json.dumps({"card": _card(device), "key": repr(key), "value": value, "digest": digest})
    with contextlib.suppress(OSError):
        path = _path(device, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
