"""Set a run up: check the data and the folder, make the model, and hand over to the loop."""

import logging
from contextlib import nullcontext
from dataclasses import asdict
from os import PathLike
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from fastrnn.errors import InputError
from fastrnn.training.data.pairs import Pairs, Source
from fastrnn.training.data.splits import run_splits
from fastrnn.training.data.tokens import tokenize
from fastrnn.training.runs.folder import RunFolder
from fastrnn.training.runs.loop import Loop, Split
from fastrnn.training.runs.setup import inherit, new_model
from fastrnn.training.runs.step import Step
from fastrnn.training.settings import CHECKPOINT_SECONDS, Columns, Settings, option

log = logging.getLogger(__name__)

_FEW = 10


def train(
    train: Source,
    out: str | PathLike[str],
    settings: Settings,
    *,
    dev: Source | None = None,
    columns: Columns | None = None,
    start_from: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    compiled: bool | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: bool = False,
) -> dict[str, Any]:
    """Train into the run folder `out`, and return the best epoch with its scores on dev.

    Args:
        dev: the pairs that choose the epoch and the threshold; by default part of `train`.
        start_from: a run whose model goes on learning, in the place of a new one.
        resume: go on from the checkpoint in `out`, given the same data and settings.
        overwrite: replace the run in `out`.
        compiled: use `torch.compile`; by default on a GPU only.
    """
    if resume and overwrite:
        raise InputError("choose one of --resume and --overwrite")
    data, folder = run_splits(train, dev, columns, settings), RunFolder(out)
    origin = None if start_from is None else RunFolder(start_from)
    if origin is not None:
        if origin.path.resolve() == folder.path.resolve():
            raise InputError("--from keeps the run that it starts from; choose another --out")
        settings = inherit(settings, origin.read_manifest()["settings"])
    manifest = run_manifest(settings, data) | {"origin": origin and origin.digest()}
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no")
    leads = accelerator.is_main_process
    with folder.locked() if leads else nullcontext():
        if finished := check_folder(folder, manifest, resume, overwrite):
            return finished
        restoring = resume and folder.checkpoint.exists()
        torch.manual_seed(settings.seed)
        if restoring:
            settings, (model, tokenizer) = folder.read_manifest()["settings"], folder.rebuild()
            tokens = tokenize(data["train"], tokenizer, settings.max_length or 0)
        else:
            settings, model, tokenizer, tokens = new_model(settings, data["train"], origin)
        whole = tokenize(data["dev"], tokenizer, max(tokenizer.model_max_length, tokens.limit))
        splits = Split.of(data["train"], tokens), Split(whole, np.array(data["dev"].labels))
        # Every process has looked at the folder before the first one changes it.
        accelerator.wait_for_everyone()
        if leads and not restoring:
            folder.start({**manifest, "settings": settings}, model, tokenizer)
        step = Step(
            model.to(accelerator.device),
            settings,
            replicate=accelerator.prepare_model,
            rank=accelerator.process_index,
            world=accelerator.num_processes,
            compiled=accelerator.device.type == "cuda" if compiled is None else compiled,
        )
        loop = Loop(step, *splits, folder, accelerator, checkpoint_seconds, progress)
        if restoring:
            loop.restore()
        if leads:
            _describe(loop)
        result = loop.run()
        if leads:
            folder.write_manifest({**folder.read_manifest(), "result": result})
            folder.checkpoint.unlink(missing_ok=True)
        accelerator.wait_for_everyone()
        return result


def run_manifest(settings: Settings, data: dict[str, Pairs]) -> dict[str, Any]:
    digests = {name: {"pairs": len(p), "sha256": p.digest()} for name, p in data.items()}
    return {"settings": settings, "data": digests}


def check_folder(
    folder: RunFolder, manifest: dict[str, Any], resume: bool, overwrite: bool
) -> dict[str, Any] | None:
    """Refuse whatever would lose or mix up work. Return the result if there is nothing to do."""
    if not folder.manifest.exists():
        if foreign := folder.contents():
            raise InputError(f"{foreign[0]} is not from a run; choose another --out")
        return None
    earlier = folder.read_manifest()
    if overwrite:
        return None
    if not resume:
        state, advice = (
            ("a finished", "") if "result" in earlier else ("an unfinished", "--resume, ")
        )
        raise InputError(
            f"{folder.path} holds {state} run; use {advice}--overwrite or another --out"
        )
    if earlier.get("origin") != manifest.get("origin"):
        raise InputError("cannot resume: --from has changed")
    stored = asdict(earlier["settings"])
    for name, before in stored.items():
        if before != (now := getattr(manifest["settings"].filled(stored), name)):
            raise InputError(f"cannot resume: {option(name)} was {before} and is now {now}")
    for name, now in manifest["data"].items():
        if earlier["data"][name] != now:
            raise InputError(f"cannot resume: the {name} pairs have changed")
    return earlier.get("result")


def _describe(loop: Loop) -> None:
    step = loop.step
    for name, (tokens, *_) in (("train", loop.train), ("dev", loop.dev)):
        log.info(f"{name}: {len(tokens):,} pairs; {tokens.truncation()}")
    if (rarer := np.bincount(loop.dev.labels.astype(int), minlength=2).min()) < _FEW:
        log.warning(
            f"dev has only {rarer} pairs of one label, too few to choose an epoch and a threshold "
            "well; give --dev, or a larger --holdout"
        )
    packed = loop.train.tokens.batch(np.arange(1), step.model, step.device).packing is not None
    facts = [
        step.device.type + (f" x {step.world}" if step.world > 1 else ""),
        "bf16" if step.bf16 else "fp32",
        *(["packed" if packed else "padded"] if step.settings.encoder else []),
        f"{loop.steps_per_epoch:,} steps an epoch",
        *([f"resuming after step {loop.at.step}"] if loop.at.step else []),
    ]
    log.info(", ".join(facts))
