#!/usr/bin/env bash
# All that needs a GPU: scripts/gpu_check.py, the tests with vLLM or up to four GPUs, and the speed on all GPUs together.
# First: scripts/setup.sh && .venv/bin/pip install -e '.[gpu]'. Arguments go to scripts/bench/throughput.py.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-.venv/bin/python}

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "error: $python has no torch that sees a GPU, so nothing was checked." >&2
  exit 2
fi

status=0
"$python" scripts/gpu_check.py || status=1
"$python" -m pytest -m gpu --numprocesses 0 tests/gpu || status=1
"$python" scripts/bench/throughput.py "$@" || status=1
exit "$status"
