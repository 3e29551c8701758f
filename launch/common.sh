# shellcheck shell=bash
# What the launch scripts share. Each of them is run as: SCRIPT [beaker | ray] [FLAG]...
# The flags go to `sandloop launch`, and win over the script's own. docs/launching.md has the rest.
set -euo pipefail

launch_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
beaker_flags=()

opensandbox_mirror() {
  echo "${IMAGE_PREFIX:-${SWERL_OPENSANDBOX_IMAGE_PREFIX:-none}}"
}

# Usage: launch NAME CONFIG [FLAG]... -- [the script's own arguments]
launch() {
  local name=$1 config=$launch_dir/configs/$2 target=beaker sandloop=sandloop
  shift 2
  # A new name makes a new run. The name of an earlier one, as --run.name, resumes it.
  local flags=(--run.name "$name-$(date +%Y%m%d-%H%M%S)")
  while [[ $1 != -- ]]; do
    flags+=("$1")
    shift
  done
  shift
  if [[ ${1:-} == beaker || ${1:-} == ray ]]; then
    target=$1
    shift
  fi
  if [[ $target == beaker ]]; then
    export BEAKER_CLUSTER=${BEAKER_CLUSTER:-ai2/jupiter}
    flags+=(--preemptible ${beaker_flags[@]+"${beaker_flags[@]}"})
  fi
  if ! command -v sandloop >/dev/null && [[ -x $launch_dir/../.venv/bin/sandloop ]]; then
    sandloop=$launch_dir/../.venv/bin/sandloop
  fi
  exec "$sandloop" launch "$target" "$config" "${flags[@]}" "$@"
}
