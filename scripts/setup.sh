#!/usr/bin/env bash
# Makes .venv and installs what training needs in it. It may be run again at any time.
# Usage: scripts/setup.sh [EXTRA]...    The extra `dev` has the test tools.
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! -x .venv/bin/pip ]]; then
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11} ""; do
    [[ -n $python ]] || { echo "sandloop needs Python 3.11 or later. Name one in PYTHON." >&2; exit 2; }
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -m venv .venv
fi

# pip only warns of an extra that does not exist.
for extra in "$@"; do
  .venv/bin/python - "$extra" <<'END'
import sys, tomllib
with open("pyproject.toml", "rb") as file:
    known = tomllib.load(file)["project"]["optional-dependencies"]
if sys.argv[1] not in known:
    sys.exit(f"There is no extra named {sys.argv[1]}. These are the extras: {', '.join(known)}.")
END
done

extras=$(IFS=,; echo "$*")
stamp=.venv/installed${extras:+-$extras}.toml
if ! cmp -s pyproject.toml "$stamp"; then
  echo "Installing sandloop into .venv. This takes a few minutes." >&2
  .venv/bin/pip install --editable ".${extras:+[$extras]}"
  cp pyproject.toml "$stamp"
  echo "sandloop is installed. To use it, run: source $PWD/.venv/bin/activate" >&2
fi
