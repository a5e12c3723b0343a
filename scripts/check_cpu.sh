#!/usr/bin/env bash
# Tests the CPU kernels under AddressSanitizer and UBSan, with the AVX-512 and bfloat16 paths built
# from AVX2 instructions. Needs x86-64 Linux, GCC and the dev extra.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cmake -S . -B "$work/build" -DFASTRNN_CUDA=OFF -DFASTRNN_EMULATE_AVX512=ON \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" \
  -DCMAKE_CXX_FLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -g1"
cmake --build "$work/build" --parallel
cp -r fastrnn tests pyproject.toml "$work"
rm -f "$work"/fastrnn/*.so
cmake --install "$work/build" --prefix "$work"

cd "$work"
LD_PRELOAD="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 python -m pytest -n 2 --capture=sys -k "test_cpu or test_direct" \
  tests/backends/test_recurrence.py tests/backends/test_pair_kernels.py tests/ops/test_direct.py \
  tests/nn/test_frozen.py tests/cells/test_kernels.py tests/cells/test_operators.py
