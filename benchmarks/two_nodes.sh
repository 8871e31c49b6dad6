#!/usr/bin/env bash
# Train as two nodes that share nothing but a virtual cable, and count the bytes that cross it.
# Each node is a network namespace with its own output folder. Needs root and iproute2.
#
# Usage: benchmarks/two_nodes.sh EVENTS [options of dts train]
set -euo pipefail

work=$(mktemp -d)
nodes=("dts-$$-0" "dts-$$-1")
trap 'for node in "${nodes[@]}"; do ip netns delete "$node"; done; rm -rf "$work"' EXIT

for node in "${nodes[@]}"; do ip netns add "$node"; done
ip link add wire netns "${nodes[0]}" type veth peer name wire netns "${nodes[1]}"
for rank in 0 1; do
  ip -n "${nodes[rank]}" address add "192.0.2.$((rank + 1))/24" dev wire
  ip -n "${nodes[rank]}" link set wire up
  ip -n "${nodes[rank]}" link set lo up
done

launchers=()
for rank in 0 1; do
  GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 ip netns exec "${nodes[rank]}" \
    torchrun --nnodes 2 --node-rank "$rank" --master-addr 192.0.2.1 \
    -m deeptimestream train "$@" --out "$work/$rank/model" &
  launchers+=($!)
done
failed=0
for launcher in "${launchers[@]}"; do wait "$launcher" || failed=1; done
((failed == 0))

test ! -e "$work/1/model" # one node writes
sent=$(ip netns exec "${nodes[1]}" cat /sys/class/net/wire/statistics/tx_bytes)
samples=$(grep -oP '"samples": \K\d+' "$work/0/model/metrics.json")
echo "The second node sent $sent bytes: $((sent / samples)) for each of the run's $samples samples."
