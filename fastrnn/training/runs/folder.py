"""The layout of a run folder."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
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
from fastrnn.training.settings import PAPER, Settings

FORMAT_VERSION = 2
# What format 1, which does not list its assets, may have written besides the required ones.
_TOKENIZER_FILES = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.txt", "vocab.json", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
)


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

    def contents(self, assets: Iterable[str] = ()) -> list[Path]:
        """Return those of a run's files that exist, the manifest apart."""
        paths = [self.checkpoint, self.weights, self.metrics]
        paths += (self.assets / Path(name).name for name in assets)
        paths += (self.plots / f"{name}.png" for name in plots.PLOTS)
        return [path for path in paths if path.is_file()]

    def _own_assets(self) -> list[str]:
        if not self.manifest.exists():
            return []
        manifest = self.read_manifest()
        unlisted = manifest["format_version"] == 1 and manifest["settings"].encoder
        return [*manifest["assets"], *(_TOKENIZER_FILES if unlisted else ())]

    def read_manifest(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {self.manifest.name}")
        manifest = self.read_json(self.manifest, FORMAT_VERSION)
        with self.reading(self.manifest):
            settings = Settings(**manifest["settings"]).filled(PAPER)  # as format 1 trained
        assets = list(RECIPES[settings.model].required)
        return {"assets": assets, **manifest, "settings": settings}

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        content = {**manifest, "settings": asdict(manifest["settings"])}
        if manifest.get("format_version") == 1:
            content["assets"] = sorted(
                p.name for p in self.contents(self._own_assets()) if p.parent == self.assets
            )
        self.write_json(self.manifest, FORMAT_VERSION, content | {"format_version": FORMAT_VERSION})

    def digest(self) -> str:
        """Tell this finished run from any other."""
        with self.reading(self.metrics):
            return hashlib.sha256(
                self.manifest.read_bytes() + self.metrics.read_bytes()
            ).hexdigest()

    def clear(self) -> None:
        """Delete the run. Files that are no part of one are left alone."""
        for path in self.contents(self._own_assets()):
            path.unlink()
        self.manifest.unlink(missing_ok=True)

    def start(self, manifest: dict[str, Any], model: PairModel, tokenizer: Tokenizer) -> None:
        """Replace any earlier run."""
        with TemporaryDirectory() as staging:
            RECIPES[manifest["settings"].model].save(model, tokenizer, Path(staging))
            files = sorted(Path(staging).iterdir())
            for name in sorted({file.name for file in files} - {*self._own_assets()}):
                if (self.assets / name).exists():
                    raise InputError(
                        f"{self.assets / name} is not from a run; choose another --out"
                    )
            self.clear()
            self.write_manifest({**manifest, "assets": [file.name for file in files]})
            for file in files:
                with self.replacing(self.assets / file.name) as partial:
                    shutil.copyfile(file, partial)

    def rebuild(self) -> tuple[PairModel, Tokenizer]:
        """Return the run's model, with weights still to be loaded, and its tokenizer."""
        manifest = self.read_manifest()
        recipe = RECIPES[manifest["settings"].model]
        for name in manifest["assets"]:
            if not (self.assets / name).is_file():
                raise InputError(f"{self.assets / name} is missing")
        with self.reading(self.assets), torch.random.fork_rng(devices=[]):
            source, tokenizer = recipe.restore(self.assets)
            return recipe.build(source, manifest["settings"]), tokenizer

    def load(self) -> tuple[PairModel, Tokenizer, float]:
        """Return the best epoch so far, its tokenizer and its threshold."""
        manifest = self.read_manifest()
        if "result" not in manifest and not self.weights.exists():
            raise InputError(f"{self.path} has not finished an epoch; train on with --resume")
        weights, notes = self.read_tensors(self.weights)
        model, tokenizer = self.rebuild()
        with self.reading(self.weights):
            model.load_state_dict(weights)
            return model, tokenizer, manifest.get("result", notes)["threshold"]

    def write_tensors(self, path: Path, tensors: dict[str, Tensor], notes: dict[str, Any]) -> None:
        """Keep `notes` in the same file, so that they can never describe other tensors."""
        on_host, seen = {}, set()
        for name, tensor in tensors.items():
            tied = tensor.untyped_storage().data_ptr() in seen  # which safetensors refuses
            seen.add(tensor.untyped_storage().data_ptr())
            on_host[name] = tensor.to("cpu", copy=tied).contiguous()
        with self.replacing(path) as partial:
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
