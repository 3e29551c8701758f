#!/usr/bin/env bash
# Usage: two_nodes.sh HIDDEN_FOLDER COMMAND...
# Forms a Ray cluster of two network namespaces and submits COMMAND to it. The second node cannot see the folder.
# Run it as the first process of new pid, mount and network namespaces: every process then ends with it.
set -euo pipefail
[[ $$ == 1 ]]
hidden=$1
shift
mount -t tmpfs none /run
ip link set lo up
ip netns add second
ip link add first type veth peer name second netns second
ip address add 10.77.0.1/24 dev first
ip link set first up
ip -n second address add 10.77.0.2/24 dev second
ip -n second link set second up
ip -n second link set lo up

node=(--num-cpus 1 --object-store-memory 2000000000 --disable-usage-stats)
ray start --head --node-ip-address 10.77.0.1 "${node[@]}"
ip netns exec second unshare --mount --uts bash -ec '
  hostname second
  mount -t tmpfs none "$0"
  ray start --address 10.77.0.1:6379 --node-ip-address 10.77.0.2 "$@"' "$hidden" "${node[@]}"
ray job submit --address http://127.0.0.1:8265 -- "$@"
