"""The run folder: its layout, and writes that a crash cannot tear."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from fastrnn.errors import InputError
from fastrnn.models import PairModel
from fastrnn.training import plots
from fastrnn.training.recipes import recipe
from fastrnn.training.settings import Settings

FORMAT_VERSION = 1


class RunFolder:
    """The files of one run. The manifest gains a `result` when the run has finished."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = self.path / "run.json"
        self.assets = self.path / "assets"
        self.weights = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.metrics = self.path / "metrics.csv"
        self.plots = self.path / "plots"
        self._partial = self.path / ".partial"

    def contents(self) -> list[Path]:
        """Return those of a run's files that exist, the manifest apart."""
        names = (self.checkpoint, self.weights, self.metrics, self.assets, self.plots)
        return [path for path in names if path.exists()]

    def read_manifest(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.manifest.name}")
        with self.reading(self.manifest):
            manifest = json.loads(self.manifest.read_text("utf-8"))
            if manifest["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.path} was written by a later release; upgrade fastrnn")
            return {**manifest, "settings": Settings(**manifest["settings"])}

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        content = {"format_version": FORMAT_VERSION, **manifest}
        content["settings"] = asdict(manifest["settings"])
        with self._replacing(self.manifest) as partial:
            partial.write_text(json.dumps(content, indent=2) + "\n", "utf-8")

    def start(self, manifest: dict[str, Any], model: PairModel, tokenizer: Tokenizer) -> None:
        """Replace any earlier run. Files that are no part of a run are left alone."""
        for path in self.contents():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.write_manifest(manifest)
        recipe(manifest["settings"].model).save(model, tokenizer, self.assets)

    def rebuild(self, settings: Settings) -> tuple[PairModel, Tokenizer]:
        """Return the run's model, with weights still to be loaded, and its tokenizer."""
        with self.reading(self.assets), torch.random.fork_rng(devices=[]):
            if not self.assets.is_dir():
                raise FileNotFoundError("no such folder")
            return recipe(settings.model).rebuild(settings, self.assets)

    def write_tensors(self, path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Keep `notes` in the same file, so that they can never describe other tensors."""
        with self._replacing(path) as partial:
            on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            save_file(on_host, partial, {"fastrnn": json.dumps(notes)})
            shutil.copymode(self.manifest, partial)

    def read_tensors(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        with self.reading(path), safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            return tensors, json.loads(file.metadata()["fastrnn"])

    def write_history(self, history: list[dict[str, float]]) -> None:
        with self._replacing(self.metrics) as partial:
            pd.DataFrame(history).to_csv(partial, index=False)
        self.plots.mkdir(exist_ok=True)
        for name in plots.PLOTS:
            with self._replacing(self.plots / f"{name}.png") as partial, partial.open("wb") as file:
                plots.draw(name, history, file)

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
    def _replacing(self, path: Path) -> Iterator[Path]:
        # A folder, because safetensors puts a temporary file of its own beside its target.
        self._partial.mkdir(exist_ok=True)
        partial = self._partial / path.name
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot write {path}: {error}") from error
        finally:
            shutil.rmtree(self._partial)
