"""The paper's experiment: train several models on the same pairs, score them and time them."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from fastrnn.errors import InputError
from fastrnn.training.data.pairs import Pairs, Source, labelled_pairs
from fastrnn.training.data.splits import paper_split, run_splits, sample
from fastrnn.training.experiment import report
from fastrnn.training.experiment.step_times import step_times
from fastrnn.training.runs import trainer
from fastrnn.training.runs.folder import RunFolder
from fastrnn.training.runs.matcher import Matcher
from fastrnn.training.runs.setup import new_model
from fastrnn.training.runs.storage import Folder
from fastrnn.training.settings import (
    BERT_MODELS,
    CHECKPOINT_SECONDS,
    MODELS,
    PAPER,
    TIMING_SECONDS,
    Columns,
    Settings,
    option,
)

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def compare(
    train: Source,
    out: str | PathLike[str],
    settings: Sequence[Settings],
    *,
    dev: Source | None = None,
    test: Source | None = None,
    columns: Columns | None = None,
    max_test_pairs: int | None = None,
    timing_seconds: float = TIMING_SECONDS,
    overwrite: bool = False,
    compiled: bool | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    progress: bool = False,
) -> report.Tables:
    """Train a model for each of `settings` into `out`, and write the report there.

    Work that `out` already holds is kept, unless `overwrite` is set. `dev` and `test`, where
    missing, are drawn from `train`. The other arguments are those of `fastrnn.training.train`.
    """
    _check_arguments(settings, max_test_pairs, timing_seconds)
    sources = {"train": train, "dev": dev, "test": test}
    data = {name: labelled_pairs(s, columns) for name, s in sources.items() if s is not None}
    missing = [name for name in sources if name not in data]
    drawn = paper_split(data["train"], missing, settings[0].seed) if missing else {}
    data |= drawn
    used = run_splits(data["train"], data["dev"], None, settings[0])
    tested = sample(data["test"], max_test_pairs, np.random.default_rng(settings[0].seed))
    settings = [_with_encoder(chosen, used["train"]).filled(PAPER) for chosen in settings]

    folder = Folder(out)
    record = folder.path / "comparison.json"
    with folder.locked():
        measured = _earlier_measurements(folder)
        runs = {chosen.model: RunFolder(folder.path / chosen.model) for chosen in settings}
        _check_runs(settings, runs, used, overwrite)
        if overwrite:
            # All at once, so that no old run is left for a later resume to mistake for a new one.
            for name, run in runs.items():
                measured.pop(name, None)
                with run.locked():
                    run.clear()
        folder.write_json(record, FORMAT_VERSION, {"models": measured})
        for name, pairs in drawn.items():
            folder.write_text(folder.path / "split" / f"{name}.jsonl", _json_lines(pairs))

        settings = [*_kept(folder, measured, runs, used), *settings]
        runs = {chosen.model: RunFolder(folder.path / chosen.model) for chosen in settings}
        for number, chosen in enumerate(settings, 1):
            log.info(f"\n{chosen.model} ({number} of {len(settings)})")
            run = runs[chosen.model]
            if compiled or torch.cuda.is_available():
                # The models share a `forward`, and would use up its allowance of graphs.
                torch.compiler.reset()
            trainer.train(
                data["train"],
                run.path,
                chosen,
                dev=data["dev"],
                resume=True,
                compiled=compiled,
                checkpoint_seconds=checkpoint_seconds,
                progress=progress,
            )
            about = {"run": run.digest(), "test": tested.digest()}
            if measured.get(chosen.model, {}).get("about") != about:
                matcher = Matcher(run.path, progress=progress)
                scores = matcher.evaluate(tested)
                log.info(f"test accuracy {scores['accuracy']:.2%}; timing it beside stock modules")
                step = step_times(matcher, used["train"], timing_seconds)
                measured[chosen.model] = {"about": about, "test": scores, "step": step}
                folder.write_json(record, FORMAT_VERSION, {"models": measured})
        with folder.reading(record):
            return report.write(folder, runs, measured, {**used, "test": tested}, missing)


def _check_arguments(settings: Sequence[Settings], test_pairs: int | None, seconds: float) -> None:
    names = [chosen.model for chosen in settings]
    if not names or len(set(names)) < len(names):
        raise InputError("name at least one model, and each only once")
    for name in ("seed", "max_pairs", "max_dev_pairs"):
        if len({getattr(chosen, name) for chosen in settings}) > 1:
            raise InputError(f"the models must share {option(name)}, to see the same pairs")
    if test_pairs is not None and test_pairs < 1:
        raise InputError(f"--max-test-pairs must be at least 1, not {test_pairs}")
    if not 0 <= seconds < math.inf:
        raise InputError(f"--timing-seconds must be at least 0, not {seconds}")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("a comparison runs in one process; start it without torchrun")


def _with_encoder(settings: Settings, pairs: Pairs) -> Settings:
    """Give a BERT model without an encoder the paper's one for the pairs' language."""
    if settings.model not in BERT_MODELS or settings.encoder:
        return settings
    text = "".join(pairs.text_a[:: max(len(pairs) // 1000, 1)])
    chinese = len(re.findall("[\u4e00-\u9fff]", text)) > len(re.findall("[A-Za-z]+", text))
    encoder = "google-bert/bert-base-chinese" if chinese else "google-bert/bert-base-uncased"
    log.info(f"{settings.model} takes {encoder}; choose another with --encoder")
    return replace(settings, encoder=encoder)


def _earlier_measurements(folder: Folder) -> dict[str, Any]:
    record = folder.path / "comparison.json"
    if record.exists():
        with folder.reading(record):
            return dict(folder.read_json(record, FORMAT_VERSION)["models"])
    for name in (*report.FILES, "split"):
        if (folder.path / name).exists():
            raise InputError(f"{folder.path / name} is not from a comparison; choose another --out")
    return {}


def _kept(
    folder: Folder, measured: dict[str, Any], named: dict[str, RunFolder], data: dict[str, Pairs]
) -> Iterator[Settings]:
    """Yield the settings of earlier models that were not named again, and belong in the report."""
    for name in (name for name in MODELS if name in measured and name not in named):
        run = RunFolder(folder.path / name)
        manifest = run.read_manifest() if run.manifest.exists() else {}
        settings: Any = manifest.get("settings")
        if (
            "result" in manifest
            and manifest["data"] == trainer.run_manifest(settings, data)["data"]
        ):
            yield settings
        else:
            log.warning(f"{name} is left out of the report: it is no finished run on these pairs")


def _check_runs(
    settings: Sequence[Settings], runs: dict[str, RunFolder], data: dict[str, Pairs], fresh: bool
) -> None:
    """Meet a changed option, or an encoder or vectors that do not load, before hours of work."""
    sources = {}
    for chosen in settings:
        run, manifest = runs[chosen.model], trainer.run_manifest(chosen, data)
        try:
            finished = trainer.check_folder(run, manifest, not fresh, fresh)
        except InputError as error:
            raise InputError(f"{chosen.model}: {error}") from error
        if (chosen.encoder or chosen.vectors) and not finished:
            sources[chosen.encoder, chosen.vectors, chosen.embedding_size] = chosen
    for chosen in sources.values():
        new_model(chosen, data["train"])


def _json_lines(pairs: Pairs) -> str:
    rows = zip(pairs.text_a, pairs.text_b, pairs.labels or (), strict=True)
    records = ({"text_a": a, "text_b": b, "label": int(label)} for a, b, label in rows)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
