"""Compiles the kernels' own source for the host, under a sanitizer."""

import subprocess
import sysconfig
from pathlib import Path

from tests.support import ROOT

CSRC = ROOT / "csrc"
COMPILE = ["g++", "-std=c++17", "-pthread", "-fPIC", f"-I{CSRC}", f"-I{Path(__file__).parent}"]
STRICT = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas", "-fno-strict-aliasing"]


def binding(folder):
    """The slow part, which has no kernel in it and so serves both sanitizers."""
    import pybind11

    includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    source, result = CSRC / "cuda" / "module.cpp", folder / "module.o"
    subprocess.run([*COMPILE, *includes, "-c", source, "-o", result], check=True)
    return result


def module(folder, binding, sanitizers):
    source, result = folder / "kernels.cpp", folder / "_cuda.so"
    # Inlining everything, as a card needs, would multiply the time to compile.
    lines = ['#include "cells/cell.h"', "#undef FASTRNN_INLINE", "#define FASTRNN_INLINE inline"]
    lines += [f'#include "{path}"' for path in sorted((CSRC / "cuda").rglob("*.cu"))]
    source.write_text("\n".join(lines) + "\n")
    checks = ["-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    flags = [*(checks if sanitizers else ["-O1"]), "-shared"]
    subprocess.run([*COMPILE, *STRICT, *flags, source, binding, "-o", result], check=True)
    return result


def runtime(name):
    """Return the path of one of the compiler's libraries, or None if it has none."""
    asked = ["g++", f"-print-file-name=lib{name}.so"]
    path = Path(subprocess.run(asked, capture_output=True, text=True, check=True).stdout.strip())
    return path if path.is_absolute() else None
