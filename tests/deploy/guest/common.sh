# shellcheck shell=bash
# What each script begins with. /share/site has the wheel, installed.
export PATH=/share/site/bin:$PATH
export HVD_SILENCE_TIMEOUT_SECONDS=60 # An emulated machine pauses for seconds.
echo /share/site >/usr/lib/python3/dist-packages/hvd.pth
ip link add outward up type dummy
ip address add 10.79.0.1/24 dev outward
ip route add default dev outward

trap '(($? == 0)) || journalctl --lines=60 --no-hostname' EXIT

# Repeats a command until it succeeds, for up to $patience seconds.
await() {
  local deadline=$((SECONDS + ${patience:-180}))
  set +x
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { "$@" || exit 1; }
    sleep 2
  done
  set -x
}
