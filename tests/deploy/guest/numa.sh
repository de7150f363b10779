# shellcheck shell=bash
# Prints where each agent has put its exchanging thread and its windows.
placement() {
  rm -f /tmp/stop log
  hvdrun -H localhost:1,127.0.0.1:1 "${@:2}" python3 /share/rank.py /tmp/stop >log &
  await grep "rank 1 is running" log
  set +x
  for pid in $(pgrep --exact hvd-agent); do
    thread=$(dirname "$(grep -l hvd-exchange "/proc/$pid"/task/*/comm | head -n 1)")
    echo "$1 thread $(grep Cpus_allowed_list "$thread/status" | cut -f 2)"
    grep 'interleave.*memfd' "/proc/$pid/numa_maps" | sed "s/^/$1 window /"
  done
  set -x
  touch /tmp/stop
  wait $!
  cat log
}
placement first numactl --cpunodebind=0
placement second numactl --cpunodebind=1
placement unbound
