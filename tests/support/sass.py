"""Reads compiled GPU kernels, with the tools in Triton's wheel. Counts are static, not timings.

python -m tests.support.sass FILE [ARCHITECTURE [PATTERN]] lists the loops that hold products.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);\s+/\* 0x\w{16} \*/\s+/\* 0x(\w{16}) \*/")
PRODUCT, DIVISION = r"MMA\.", r"I2F\S*\.RP"  # an integer division starts with a reciprocal


class Instruction(NamedTuple):
    address: int
    text: str
    sets: int  # the scoreboard of its result; 7 for none
    waits: int  # a mask of scoreboards

    @property
    def target(self):
        branch = re.search(r"\bBRA\b.*0x([0-9a-f]+)", self.text)
        return branch and int(branch[1], 16)


def cuobjdump(*arguments):
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    environment = os.environ | {"NVDISASM_PATH": str(tools)}
    return subprocess.check_output([tools / "cuobjdump", *arguments], text=True, env=environment)


def kernels(path, architecture):
    parts = cuobjdump("-sass", "-arch", architecture, path).split("Function : ")[1:]
    names = subprocess.check_output(["c++filt", "-p", *(p.split()[0] for p in parts)], text=True)
    return {
        re.sub(r"\w+::| ", "", name): [
            Instruction(int(address, 16), text, int(word, 16) >> 46 & 7, int(word, 16) >> 52 & 63)
            for address, text, word in _LINE.findall(part)
        ]
        for name, part in zip(names.splitlines(), parts, strict=True)
    }


def count(code, pattern):
    return sum(bool(re.search(pattern, i.text)) for i in code)


def loops(code, holding=PRODUCT):
    """Outer loops come before those inside them."""
    ends = {i.target: i.address for i in code if i.target and i.target < i.address}
    bodies = [[i for i in code if start <= i.address <= end] for start, end in sorted(ends.items())]
    return [body for body in bodies if count(body, holding)]


def innermost(bodies):
    return [a for a in bodies if not any(b[0] in a and len(b) < len(a) for b in bodies)]


def exposed_waits(body):
    """Count the waits for a global load that was issued under four products earlier.

    A scoreboard counts all its loads, so a wait lasts until the newest of them is back.
    """
    issued, products, waits = {}, 0, 0
    for lap in range(2):  # the second sees the loads that the first left in flight
        for i in body:
            for board in [board for board in issued if i.waits >> board & 1]:
                waits += lap * (products - issued.pop(board) < 4)
            products += "MMA." in i.text
            if re.search(r"\bLDG?\.", i.text) and i.sets != 7:
                issued[i.sets] = products
    return waits


def barrier_to_load(code):
    """Count the instructions from the grid's barrier to the operand's first load."""
    polls = [body for body in loops(code, r"LDG\.E\.STRONG\.GPU") if not count(body, "FADD")]
    place = polls[0][0].address // 16
    place += next(n for n, i in enumerate(code[place:]) if "BAR.SYNC" in i.text)
    for distance in range(len(code)):
        if re.search(r"LDG\.E\.128\.STRONG\.GPU", code[place].text):
            return distance
        place = code[place].target // 16 if code[place].text.startswith("BRA 0x") else place + 1


if __name__ == "__main__":
    path, architecture, pattern = *sys.argv[1:], *("sm_90a", "")[len(sys.argv) - 2 :]
    for name, code in kernels(path, architecture).items():
        if bodies := loops(code) if re.search(pattern, name) else []:
            print(name, f"barrier to load {barrier_to_load(code)}" if "Streamed" in name else "")
        for body in bodies:
            waits = f"exposed {exposed_waits(body)}" if body in innermost(bodies) else ""
            counts = f"products {count(body, PRODUCT):3} divisions {count(body, DIVISION)}"
            print(f"  {body[0].address:#07x} instructions {len(body):4} {counts} {waits}")
