#!/usr/bin/env bash
# The two-node toy, on Modal's sandboxes. The job needs MODAL_TOKEN_ID and MODAL_TOKEN_SECRET.
# Usage: launch/toy-modal.sh [beaker | ray] [FLAG]...
# shellcheck source=SCRIPTDIR/common.sh
source "$(dirname "$0")/common.sh"

launch toy-modal toy.toml \
  --sandbox.backend modal \
  -- "$@"
