#!/usr/bin/env bash
# Makes .venv and installs sandloop in it, with the test tools. It may be run again at any time.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -x .venv/bin/pip ]]; then
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
    [[ -n $python ]] || { echo "sandloop needs Python 3.11 or later. Name one in PYTHON." >&2; exit 2; }
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -m venv .venv
fi

if ! cmp -s pyproject.toml .venv/installed.toml; then
  echo "Installing sandloop into .venv. This takes a few minutes." >&2
  .venv/bin/pip install --quiet --editable '.[dev]'
  cp pyproject.toml .venv/installed.toml
fi
