#!/usr/bin/env bash
# The two-node toy, on the OpenSandbox server at OPEN_SANDBOX_DOMAIN. Run it before anything large.
# Usage: launch/toy-opensandbox.sh [beaker | ray] [FLAG]...
# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"

launch toy-opensandbox toy.toml \
  --sandbox.backend opensandbox \
  --sandbox.image_prefix "$(opensandbox_mirror)" \
  -- "$@"
