#!/usr/bin/env bash
# Builds the API reference from the docstrings, into FOLDER or build/reference. A warning fails it.
set -euo pipefail
cd "$(dirname "$0")/.."
python -W error:::pdoc -W error:::pdoc.doc -W error:::pdoc.doc_types -W error:::pdoc.extract -m pdoc \
  --docformat google --output-directory "${1:-build/reference}" \
  fastrnn fastrnn.models fastrnn.training fastrnn.errors
