"""The epochs of a run, in a form that can stop after any step and go on to the same result."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor

from fastrnn.errors import InputError
from fastrnn.training.data.pairs import Pairs
from fastrnn.training.data.tokens import Tokens
from fastrnn.training.runs.folder import RunFolder
from fastrnn.training.runs.inference import infer
from fastrnn.training.runs.loss import meanings
from fastrnn.training.runs.metrics import choose_threshold, report
from fastrnn.training.runs.progress import progress_bar
from fastrnn.training.runs.step import Step, rate_factor

log = logging.getLogger(__name__)

# Reading a GPU's results makes the host wait, so they are collected over this many steps.
_STEPS_PER_READ = {"cpu": 1, "cuda": 50}


class Split(NamedTuple):
    tokens: Tokens
    labels: np.ndarray
    meanings: np.ndarray | None = None

    @classmethod
    def of(cls, pairs: Pairs, tokens: Tokens) -> "Split":
        return cls(tokens, np.array(pairs.labels), meanings(pairs))


@dataclass
class Totals:
    """Sums over the current epoch so far."""

    loss: float = 0.0
    right: float = 0.0
    norm: float = 0.0
    max_norm: float = 0.0
    seconds: float = 0.0


@dataclass
class Position:
    """All that a checkpoint holds besides tensors. Order and dropout follow from the step."""

    step: int = 0
    totals: Totals = field(default_factory=Totals)
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=dict)


@dataclass
class Loop:
    step: Step
    train: Split
    dev: Split
    folder: RunFolder
    accelerator: Accelerator
    checkpoint_seconds: float
    progress: bool
    at: Position = field(default_factory=Position)

    def __post_init__(self) -> None:
        self.settings, self.model = self.step.settings, self.step.model
        self.steps_per_epoch = math.ceil(len(self.train.labels) / self.settings.batch_size)
        self.leads = self.accelerator.is_main_process
        self.progress &= self.leads
        self.saved_at = time.monotonic()

    def run(self) -> dict[str, Any]:
        """Train to the end, and return the best epoch's scores on dev."""
        for epoch in range(len(self.at.history) + 1, self.settings.epochs + 1):
            with _deferred_interrupt() as interrupted:
                self._train_epoch(epoch, interrupted)
            self._close_epoch(epoch)
            if epoch < self.settings.epochs:
                self._save()
        return self.at.best

    def restore(self) -> None:
        tensors, notes = self.folder.read_tensors(self.folder.checkpoint)
        weights = {}
        moments: dict[int, dict[str, Tensor]] = {}
        with self.folder.reading(self.folder.checkpoint):
            for key, tensor in tensors.items():
                owner, _, name = key.partition("/")
                if owner == "model":
                    weights[name] = tensor
                else:
                    moments.setdefault(int(owner), {})[name] = tensor.clone()
            self.model.load_state_dict(weights)
            optimizer = self.step.optimizer
            optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})
            self.at = Position(**{**notes, "totals": Totals(**notes["totals"])})

    def _train_epoch(self, epoch: int, interrupted: threading.Event) -> None:
        settings, size, steps = self.settings, self.settings.batch_size, self.steps_per_epoch
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(self.train.labels))
        per_read = _STEPS_PER_READ[self.step.device.type]
        self.model.train()
        with progress_bar(f"epoch {epoch}/{settings.epochs}", steps, self.progress) as advance:
            for first in range(self.at.step - (epoch - 1) * steps, steps, per_read):
                started, results = time.monotonic(), []
                done = min(first + per_read, steps)
                for number in range(first, done):
                    seeds = np.random.SeedSequence([settings.seed, self.at.step, self.step.rank, 1])
                    torch.manual_seed(int(seeds.generate_state(1)[0]))
                    factor = rate_factor(self.at.step, steps * settings.epochs, settings.warmup)
                    indices = order[number * size : (number + 1) * size]
                    results.append(self.step(*self.train[:2], indices, factor, self.train.meanings))
                    self.at.step += 1
                due = time.monotonic() - self.saved_at >= self.checkpoint_seconds
                due, stop = self._collect(results, due, interrupted.is_set())
                self.at.totals.seconds += time.monotonic() - started
                advance(done, f"loss {self.at.totals.loss / min(done * size, len(order)):.4f}")
                if due or stop:
                    self._save()
                if stop:
                    log.info(f"stopped and saved after step {self.at.step}")
                    raise KeyboardInterrupt

    def _collect(self, results: list[Tensor], due: bool, stop: bool) -> tuple[bool, bool]:
        """Add up the steps of all processes, which also agree here on saving and stopping."""
        wishes = torch.tensor([due, stop, 0.0], device=self.step.device)
        *steps, votes = self.accelerator.reduce(torch.stack([*results, wishes]), "sum").tolist()
        totals = self.at.totals
        for loss, right, norms in steps:
            self._require_finite(math.isfinite(loss + norms), "the loss or its gradient")
            totals.loss += loss
            totals.right += right
            totals.norm += norms / self.step.world
            totals.max_norm = max(totals.max_norm, norms / self.step.world)
        return bool(votes[0]), bool(votes[1])

    def _close_epoch(self, epoch: int) -> None:
        logits, labels = self._dev_logits(), self.dev.labels.tolist()
        self._require_finite(bool(logits.isfinite().all()), "the dev loss")
        probabilities = logits.sigmoid().numpy()
        scores = report(labels, probabilities, choose_threshold(labels, logits.numpy()))
        totals, pairs = self.at.totals, len(self.train.labels)
        row = {
            "epoch": epoch,
            "train_loss": totals.loss / pairs,
            "train_accuracy": totals.right / pairs,
            "gradient_norm": totals.norm / self.steps_per_epoch,
            "max_gradient_norm": totals.max_norm,
            "dev_loss": F.binary_cross_entropy_with_logits(
                logits, logits.new_tensor(labels)
            ).item(),
            **{f"dev_{name}": scores[name] for name in scores["at_half"]},
            **{f"dev_{name}_at_half": value for name, value in scores["at_half"].items()},
            "threshold": scores["threshold"],
            "train_seconds": totals.seconds,
            "dev_average_precision": scores["average_precision"],
        }
        self.at.history.append(row)
        self.at.totals = Totals()
        # A checkpoint of format 1 has no average precision, and goes on by accuracy.
        by = (
            "accuracy" if "dev_average_precision" not in self.at.history[0] else "average_precision"
        )
        # Dev pairs of one label cannot rank the epochs, so the last is kept.
        improved = scores[by] > self.at.best.get(by, -1.0) or len(set(labels)) < 2
        if improved:
            self.at.best = {"epoch": epoch, **scores}
        if self.leads:
            if improved:
                self.folder.write_tensors(
                    self.folder.weights, self.model.state_dict(), self.at.best
                )
            self.folder.write_history(self.at.history)
            log.info(
                f"epoch {epoch}: train loss {row['train_loss']:.4f}, "
                f"dev loss {row['dev_loss']:.4f}, dev accuracy {scores['accuracy']:.2%}, "
                f"{totals.seconds / self.steps_per_epoch:.3g} s a step"
            )

    def _dev_logits(self) -> Tensor:
        """Each process fills in its own pairs, so the sum holds every pair exactly once."""
        count = len(self.dev.labels)
        logits = torch.zeros(count, device=self.step.device)
        mine = np.arange(self.step.rank, count, self.step.world)
        for chosen, found, _ in infer(self.model, self.dev.tokens, mine, progress=self.progress):
            logits[chosen] = found
        return self.accelerator.reduce(logits, "sum").cpu().double()

    def _save(self) -> None:
        size = torch.nn.utils.get_total_norm(self.step.parameters)
        self._require_finite(bool(size.isfinite()), "the weights")
        if self.leads:
            tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
            for index, moments in self.step.optimizer.state_dict()["state"].items():
                tensors |= {f"{index}/{name}": value for name, value in moments.items()}
            self.folder.write_tensors(self.folder.checkpoint, tensors, asdict(self.at))
        self.accelerator.wait_for_everyone()
        self.saved_at = time.monotonic()

    def _require_finite(self, finite: bool, what: str) -> None:
        if not finite:
            kept = "the last good checkpoint stays; " if self.folder.checkpoint.exists() else ""
            raise InputError(
                f"{what} stopped being finite by step {self.at.step}; {kept}"
                "start again with lower learning rates or --precision fp32"
            )


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event, so that the step ends and is saved. A second acts."""
    event = threading.Event()
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield event
        return

    def defer(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, defer)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, usual)
    if event.is_set():
        raise KeyboardInterrupt
