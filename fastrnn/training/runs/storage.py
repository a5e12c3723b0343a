"""A folder with one writer, whose files a crash cannot tear."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from fastrnn.errors import InputError


class Folder:
    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self._partial = self.path / ".partial"

    def read_json(self, path: Path, version: int) -> dict[str, Any]:
        """Read a file of format `version` or earlier."""
        with self.reading(path):
            content = json.loads(path.read_text("utf-8"))
            if content["format_version"] > version:
                raise InputError(f"{self.path} was written by a later release; upgrade fastrnn")
            return content

    def write_json(self, path: Path, version: int, content: dict[str, Any]) -> None:
        self.write_text(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")

    def write_text(self, path: Path, text: str) -> None:
        with self.replacing(path) as partial:
            partial.write_text(text, "utf-8")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second trainer out. The system frees the lock however the process ends."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(f"another process is training in {self.path}") from error
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Report what goes wrong inside as damage to `path`."""
        try:
            yield
        except InputError:
            raise
        except (OSError, KeyError, RuntimeError, SafetensorError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(f"{path} is damaged or missing: {reason}") from error

    @contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        # A folder, because safetensors puts a temporary file of its own beside its target.
        partial = self._partial / path.name
        try:
            self._partial.mkdir(exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot write {path}: {error}") from error
        finally:
            shutil.rmtree(self._partial, ignore_errors=True)
