#!/usr/bin/env bash
# Points the CPU module of WHEEL at torch's OpenMP library, and writes the result to FOLDER.
set -euo pipefail
wheel=$1 folder=$2 work=$(mktemp -d)
python -m pip install --quiet wheel
python -m wheel unpack "$wheel" --dest "$work"
for module in "$work"/*/fastrnn/_cpu*.so; do
  linked=$(otool -L "$module" | awk '/libomp/ { print $1 }')
  install_name_tool -change "$linked" @loader_path/../torch/lib/libomp.dylib "$module"
  codesign --force --sign - "$module"
done
python -m wheel pack "$work"/* --dest-dir "$folder"
