"""Which design serves a call: the fastest of those that take it and have passed their check."""

import os
import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from fastrnn.backends.gpu import catalog, fallback, kinds, memory, timing, trial
from fastrnn.backends.gpu.design import Design
from fastrnn.backends.log import Choice
from fastrnn.calls import Call, Recurrence

CHECK_SECONDS = 180.0  # for one design, compilation included


class Ranking(NamedTuple):
    designs: list[Design]  # the best first
    reason: str


def _label(design: Design) -> str:
    return f"{design.backend} {design.name}"


class Chooser:
    """Chooses among the designs of `modules`. Unless `careful`, it takes the first that fits."""

    def __init__(self, modules: dict[str, str], careful: bool, seconds: float = CHECK_SECONDS):
        self.modules, self.careful, self.seconds = modules, careful, seconds
        self.lock = threading.RLock()  # held for first calls only
        self.faults: dict[tuple[object, ...], dict[str, str]] = {}  # by kind; "" for a pass
        self.rankings: dict[tuple[object, ...], Ranking] = {}  # by shape class
        self.unsaved: set[tuple[object, ...]] = set()  # layers whose forward ran on the reference

    def run(self, op: str, forced: str | None, call: Call, *buffers: Any) -> Choice:
        direction, device = op.rpartition("_")[2], call.x.device
        forward = direction == "forward"
        if not forward and forced is None and self.unsaved and kinds.layer(call) in self.unsaved:
            return self._fall_back(op, direction, call, buffers, "its forward pass ran there")
        kind = kinds.kind(call)
        shape = kinds.rounded(call.steps), kinds.rounded(call.batch)
        saving = not forward or buffers[0][-1] is not None
        timed = self.careful and timing.allowed(device)
        key = device, op, forced, kind, shape, saving, timed
        ranking = self.rankings.get(key)
        # Within a shape class, some sizes may be refused and others not.
        design = ranking and next((d for d in ranking.designs if d.refuses(call) is None), None)
        while True:
            if ranking is None or design is None:
                with self.lock:
                    ranking = self._rank(key, direction, call, buffers)
                if not ranking.designs:
                    break
                design, self.rankings[key] = ranking.designs[0], ranking
            if self._attempt(design, call, partial(getattr(design, direction), call, *buffers)):
                return Choice(op, design.backend, design.name, ranking.reason)
            design = None
        if forced is not None:
            raise RuntimeError(f"the {forced} back end cannot run this call: {ranking.reason}")
        if forward and saving:
            self.unsaved.add(kinds.layer(call))
        reason = f"no kernel is left ({ranking.reason})"
        return self._fall_back(op, direction, call, buffers, reason)

    @staticmethod
    def _fall_back(op: str, direction: str, call: Call, buffers: Any, reason: str) -> Choice:
        getattr(fallback, direction)(call, *buffers)
        return Choice(op, "reference", "plain torch", reason)

    def _rank(self, key: tuple[Any, ...], direction: str, call: Call, buffers: Any) -> Ranking:
        device, op, forced, *shape_class, timed = key
        designs, excuses = self._candidates(forced, call)
        if self.careful:
            self._check(designs, call)
        faults, times = self._faults(call), None
        sound = [design for design in designs if not faults.get(_label(design))]
        if timed and len(sound) > 1:
            entry = "times", op, shape_class, list(map(_label, sound))
            times = memory.recall(device, entry)
            if not isinstance(times, dict):
                work = {d: partial(getattr(d, direction), call, *buffers) for d in sound}
                warm = {_label(d): run for d, run in work.items() if self._attempt(d, call, run)}
                times = timing.race(warm, device)
                if len(warm) == len(sound):  # a failure to launch may not last
                    memory.remember(device, entry, times)
            sound = [design for design in sound if _label(design) in times]
        dropped = [f"{name} was dropped: {why}" for name, why in faults.items() if why]
        if not sound:
            return Ranking([], "; ".join(dropped + excuses))
        if isinstance(times, dict):
            seconds = times
            sound.sort(key=lambda design: seconds[_label(design)])
            reason = f"it was the fastest for this class of shapes ({timing.describe(times)})"
        elif len(sound) == 1:
            reason = "it is the only design for this call"
        else:
            reason = "it comes first in the fixed order, and this call may not be timed"
        if forced is not None:
            reason = f"{forced} was forced and {reason}"
        return Ranking(sound, "; ".join([reason, *dropped]))

    def _candidates(self, forced: str | None, call: Call) -> tuple[list[Design], list[str]]:
        """Return the designs that take the call, and why the others do not."""
        designs, excuses = [], []
        for backend in self.modules if forced is None else [forced]:
            offered = catalog.load(self.modules[backend])
            if isinstance(offered, str):
                excuses.append(offered)
                continue
            for design in offered:
                if design.op == call.name:
                    excuse = design.refuses(call)
                    if excuse is None:
                        designs.append(design)
                    elif excuse not in excuses:
                        excuses.append(excuse)
        return designs, excuses

    def _faults(self, call: Call) -> dict[str, str]:
        return self.faults.setdefault((call.x.device, kinds.kind(call)), {})

    def _check(self, designs: list[Design], call: Call) -> None:
        """Get a verdict for each design, from the disk or else from a trial."""
        if os.environ.get("FASTRNN_CHECK") == "0":
            return
        device, kind, unknown = call.x.device, kinds.kind(call), []
        for design in designs:
            if _label(design) not in self._faults(call):
                fault = memory.recall(device, ("fault", kind, _label(design)))
                if isinstance(fault, str):
                    self._judge(design, call, fault)
                else:
                    unknown.append(design)
        names = [(self.modules[design.backend], design.name) for design in unknown]
        verdicts = trial.try_designs(call, names, self.seconds)
        for design, verdict in zip(unknown, verdicts, strict=True):
            if verdict.lasting:
                memory.remember(device, ("fault", kind, _label(design)), verdict.fault)
        for design, verdict in zip(unknown, verdicts, strict=True):  # a warning may raise
            self._judge(design, call, verdict.fault)

    def _judge(self, design: Design, call: Call, fault: str) -> None:
        self._faults(call)[_label(design)] = fault
        if fault:
            self.rankings.clear()
            sizes = f" of {call.hidden} units" if isinstance(call, Recurrence) else ""
            message = f"fastrnn dropped {_label(design)} for {call.name}{sizes}: {fault}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _attempt(self, design: Design, call: Call, work: Callable[[], None]) -> bool:
        """Run a design, and drop it if it cannot be compiled or launched."""
        try:
            work()
        except (torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
            raise  # no other design would fare better
        except Exception as error:
            if not self.careful:
                raise
            with self.lock:
                self._judge(design, call, f"it raised {type(error).__name__}: {str(error)[:300]}")
            return False
        return True


_on_cards = Chooser(catalog.MODULES, careful=True)
_interpreted = Chooser(catalog.MODULES, careful=False)


def _after_fork() -> None:
    _on_cards.lock, _interpreted.lock = threading.RLock(), threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


def run(op: str, forced: str | None, call: Call, *buffers: object) -> Choice:
    """Run a pass, such as "recurrence_forward", on the back end `forced` or on the best one."""
    x = call.x
    if not x.is_cuda:
        return _interpreted.run(op, forced, call, *buffers)
    with torch.cuda.device(x.get_device()):
        return _on_cards.run(op, forced, call, *buffers)
