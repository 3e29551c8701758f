#!/usr/bin/env bash
# Runs on every replica of a job of your own: forms the Ray cluster, runs COMMAND on the first, and ends with its status.
# Usage: launch/node.sh [--sweep RUN]... [--podman] [--wait-for-nodes S] [--grace S] COMMAND [ARGUMENT]...
set -euo pipefail

flags=()
while [[ ${1:-} == -* ]]; do
  if [[ $1 =~ ^--(sweep|grace|wait[-_]for[-_]nodes)$ && $# -gt 1 ]]; then
    flags+=("$1")
    shift
  fi
  flags+=("$1")
  shift
done
(($# == 0)) || flags+=(-c "exec $(printf '%q ' "$@")")
exec sandloop launch node "${flags[@]}"
