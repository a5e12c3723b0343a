"""`enable` for a whole process, with a few lines at its end on what was served."""

import atexit
import os
import sys
from collections import Counter

from fastrnn.nn.enable import enable
from fastrnn.ops import log

MAIN_PROCESS = "FASTRNN_RUN_PID"  # which alone reports that it saw nothing
_MOST_REASONS = 20


class _Tally(Counter[tuple[str, str]]):
    """A record of calls that does not grow with their number."""

    def append(self, choice: log.Choice) -> None:
        if choice.op.endswith("_forward"):
            reason = "" if choice.backend in ("cpu", "cuda", "triton") else choice.reason
            known = (choice.backend, reason) in self or len(self) < _MOST_REASONS
            self[choice.backend, reason if known else reason and "other reasons"] += 1

    def report(self) -> None:
        lines = []
        for (backend, reason), count in self.most_common():
            calls = f"{count:,} call{'s' * (count != 1)}"
            served = f"served {calls} on its {backend} kernels"
            lines.append(f"declined {calls}, because {reason}" if reason else served)
        if not lines and os.environ.get(MAIN_PROCESS) == str(os.getpid()):
            lines.append("saw no recurrent layer run in the main process")
        for line in () if sys.stderr.closed else lines:
            print("fastrnn", line, file=sys.stderr)


def start() -> None:
    tally = _Tally()
    log.open_records.append(tally)  # type: ignore[arg-type]
    os.register_at_fork(after_in_child=tally.clear)
    atexit.register(tally.report)
    enable()
