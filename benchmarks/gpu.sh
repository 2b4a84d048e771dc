#!/usr/bin/env bash
# Runs the tests and the GPU table. Usage: bash benchmarks/gpu.sh [python]
# Without a GPU it runs the tests of the GPU's code path, and the table on a few rows.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${1:-python3}

# The test workers and PyTorch share the card with JAX, which would otherwise take 75% of it.
export XLA_PYTHON_CLIENT_PREALLOCATE=false
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

if "$python" -c 'import sys, jax; sys.exit(jax.default_backend() == "cpu")'; then
  tests=(--optimized)
else
  tests=(tests/engine/test_residence.py)
fi

# A failed test must not cost the table, since time on a GPU is dear.
status=0
"$python" -m pytest -p xdist.plugin -n auto --maxprocesses 12 "${tests[@]}" || status=$?
"$python" -m benchmarks.devices.gpu
exit "$status"
