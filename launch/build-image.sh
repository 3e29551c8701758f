#!/usr/bin/env bash
# Builds launch/Dockerfile, and prints the image's name. With --beaker it also uploads the image to BEAKER_WORKSPACE.
# Usage: launch/build-image.sh [--beaker] [NAME] [--build-arg KEY=VALUE]...
# BASE chooses the CUDA image, and EXTRAS sandloop's extras. With Podman, BASE must include the registry's host.
set -euo pipefail
cd "$(dirname "$0")/.."

refuse() {
  echo "error: $1" >&2
  exit 2
}

upload=false
if [[ ${1:-} == --beaker ]]; then
  command -v beaker >/dev/null || refuse "--beaker needs Beaker's own command, which is not on PATH."
  upload=true
  shift
fi

commit=$(git rev-parse --short HEAD 2>/dev/null) || commit=unknown
# A name must not stand for two contents, and Beaker takes each name only once.
stamp=$(date +%Y%m%d-%H%M%S)
name=sandloop-$commit
if [[ $commit == unknown || -n $(git status --porcelain) ]]; then
  commit+=-$stamp
  name+=-$stamp
elif $upload; then
  name+=-$stamp
fi
if [[ $# -gt 0 && $1 != -* ]]; then
  name=$1
  shift
fi

if docker buildx version &>/dev/null; then
  build=(docker buildx build --load)
elif command -v docker >/dev/null; then
  echo "Docker has no buildx here, so its older builder is used." >&2
  build=(env DOCKER_BUILDKIT=0 docker build)
elif command -v podman >/dev/null; then
  ! $upload || refuse "--beaker needs Docker, from which Beaker's command reads the image."
  build=(podman build)
else
  refuse "neither docker nor podman is on PATH."
fi
"${build[@]}" --platform linux/amd64 --file launch/Dockerfile --tag "$name" \
  --label "org.opencontainers.image.revision=$commit" "$@" . >&2

if $upload; then
  user=$(beaker account whoami --format json | python3 -c 'import json, sys; print(json.load(sys.stdin)[0]["name"])')
  beaker image create "$name" --name "$name" ${BEAKER_WORKSPACE:+--workspace "$BEAKER_WORKSPACE"} >&2
  name=$user/$name
fi
echo "$name"
