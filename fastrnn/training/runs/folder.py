"""The layout of a run folder."""

import hashlib
import json
import shutil
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastrnn.errors import InputError
from fastrnn.models import PairModel
from fastrnn.training.data.tokens import Tokenizer
from fastrnn.training.recipes import RECIPES
from fastrnn.training.runs import plots
from fastrnn.training.runs.storage import Folder
from fastrnn.training.settings import Settings

FORMAT_VERSION = 1


class RunFolder(Folder):
    """The files of one run. The manifest gains a `result` when the run has finished."""

    def __init__(self, path: str | PathLike[str]) -> None:
        super().__init__(path)
        self.manifest = self.path / "run.json"
        self.assets = self.path / "assets"
        self.weights = self.path / "model.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.metrics = self.path / "metrics.csv"
        self.plots = self.path / "plots"

    def contents(self) -> list[Path]:
        """Return those of a run's files that exist, the manifest apart."""
        names = (self.checkpoint, self.weights, self.metrics, self.assets, self.plots)
        return [path for path in names if path.exists()]

    def read_manifest(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.manifest.name}")
        manifest = self.read_json(self.manifest, FORMAT_VERSION)
        with self.reading(self.manifest):
            return {**manifest, "settings": Settings(**manifest["settings"])}

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        content = {**manifest, "settings": asdict(manifest["settings"])}
        self.write_json(self.manifest, FORMAT_VERSION, content)

    def digest(self) -> str:
        """Tell this finished run from any other."""
        with self.reading(self.path):
            return hashlib.sha256(
                self.manifest.read_bytes() + self.metrics.read_bytes()
            ).hexdigest()

    def clear(self) -> None:
        """Delete the run. Files that are no part of one are left alone."""
        for path in self.contents():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.manifest.unlink(missing_ok=True)

    def start(self, manifest: dict[str, Any], model: PairModel, tokenizer: Tokenizer) -> None:
        """Replace any earlier run."""
        self.clear()
        self.write_manifest(manifest)
        RECIPES[manifest["settings"].model].save(model, tokenizer, self.assets)

    def rebuild(self, settings: Settings) -> tuple[PairModel, Tokenizer]:
        """Return the run's model, with weights still to be loaded, and its tokenizer."""
        with self.reading(self.assets), torch.random.fork_rng(devices=[]):
            if not self.assets.is_dir():
                raise FileNotFoundError("no such folder")
            return RECIPES[settings.model].rebuild(settings, self.assets)

    def write_tensors(self, path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Keep `notes` in the same file, so that they can never describe other tensors."""
        with self.replacing(path) as partial:
            on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            save_file(on_host, partial, {"fastrnn": json.dumps(notes)})
            shutil.copymode(self.manifest, partial)

    def read_tensors(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        with self.reading(path), safe_open(path, "pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            return tensors, json.loads(file.metadata()["fastrnn"])

    def write_history(self, history: list[dict[str, float]]) -> None:
        with self.replacing(self.metrics) as partial:
            pd.DataFrame(history).to_csv(partial, index=False)
        for name in plots.PLOTS:
            with self.replacing(self.plots / f"{name}.png") as partial:
                plots.run_curves(name, history).savefig(partial)

    def read_history(self) -> pd.DataFrame:
        with self.reading(self.metrics):
            return pd.read_csv(self.metrics)
