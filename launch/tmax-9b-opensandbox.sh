#!/usr/bin/env bash
# Qwen3.5-9B with DPPO on four nodes of 8 GPUs, with the OpenSandbox server at OPEN_SANDBOX_DOMAIN.
# Usage: launch/tmax-9b-opensandbox.sh [beaker | ray] [FLAG]...
# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"

beaker_flags=(--max_retries 5)
# The recipe's folder, server and mirror are examples. Unset, they come from the name and from this shell.
launch tmax-9b tmax-9b-dppo.toml \
  --run.dir none \
  --sandbox.opensandbox.domain none \
  --sandbox.image_prefix "$(opensandbox_mirror)" \
  -- "$@"
