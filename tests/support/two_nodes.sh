#!/usr/bin/env bash
# Usage: two_nodes.sh HIDDEN_FOLDER SCRIPT...
# Runs each bash SCRIPT in turn as Beaker runs a job of two replicas, each in a network namespace of its own. The second
# cannot see the folder. A line of the file `statuses` holds both exit statuses, and how many processes the job left.
# Run it as the first process of new pid, mount and network namespaces: every process then ends with it.
set -euo pipefail
[[ $$ == 1 ]]
hidden=$1
shift
mount -t tmpfs none /run
echo -e '127.0.0.1 localhost\n10.77.0.1 first\n10.77.0.2 second' >/run/hosts
mount --bind /run/hosts /etc/hosts
ip link set lo up
ip netns add second
ip link add first type veth peer name second netns second
ip address add 10.77.0.1/24 dev first
ip link set first up
ip -n second address add 10.77.0.2/24 dev second
ip -n second link set second up
ip -n second link set lo up

# As in a fresh container, neither node has a token for Ray.
mkdir -p ~/.ray
mount -t tmpfs -o ro none ~/.ray
export BEAKER_WORKLOAD_ID=01JOB BEAKER_REPLICA_COUNT=2 BEAKER_LEADER_REPLICA_HOSTNAME=first
export RAY_OVERRIDE_RESOURCES='{"CPU": 1}' RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=2000000000
for script; do
  # Each node has a Ray folder of its own, as a container does.
  # shellcheck disable=SC2016
  BEAKER_REPLICA_RANK=1 RAY_TMPDIR=/run/second ip netns exec second unshare --mount --uts bash -ec '
    hostname second
    mount -t tmpfs none "$0"
    exec bash -c "$1"' "$hidden" "$script" &
  first=0 second=0
  BEAKER_REPLICA_RANK=0 RAY_TMPDIR=/run/first bash -c "$script" || first=$?
  wait $! || second=$?
  # A process that was killed takes a moment to go.
  for _ in {1..300}; do
    left=(/proc/[0-9]*)
    ((${#left[@]} > 1)) || break
    sleep 0.1
  done
  echo "$first $second $((${#left[@]} - 1))" >>statuses
done
