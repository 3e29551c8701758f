#!/usr/bin/env bash
# Two runs of 1,024 sandboxes side by side, with no GPU. Both are swept, and the job fails if either does.
# Usage: launch/loadtest-opensandbox.sh [beaker | ray] [FLAG]...
# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"

launch loadtest toy.toml \
  --loadtest 2 --duration 20m --turns 8 --think 15 \
  --pool.size 1024 --pool.workers 4 \
  --env.command_timeout 120 \
  --sandbox.backend opensandbox \
  --sandbox.image_prefix "$(opensandbox_mirror)" \
  -- "$@"
