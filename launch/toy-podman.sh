#!/usr/bin/env bash
# The two-node toy, in Podman containers on its own nodes. On Beaker, each node starts Podman itself.
# Usage: launch/toy-podman.sh [beaker | ray] [FLAG]...
# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"

launch toy-podman toy.toml \
  --sandbox.backend docker \
  --sandbox.image_prefix "${IMAGE_PREFIX:-none}" \
  -- "$@"
