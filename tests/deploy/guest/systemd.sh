# shellcheck shell=bash
echo nameserver 10.79.0.53 >/etc/resolv.conf # It never answers, and /etc/hosts has the names.
useradd --create-home trainer
hvdctl certificates /root/certificates
install_services() {
  /share/deploy/systemd/install.sh --certificates /root/certificates --rendezvous guest \
    --serve-rendezvous --slots 2
}
# Two hosts by name, so that the job needs the rendezvous.
job() {
  local rank
  for rank in 0 1; do
    setpriv --reuid=trainer --regid=trainer --clear-groups env HOME=/nowhere HVD_JOB_ID="$1" \
      HOROVOD_RANK=$rank HOROVOD_SIZE=2 HOROVOD_HOSTNAME=host$rank \
      python3 /share/rank.py "${@:2}" >>"$1.log" &
  done
  wait -n && wait -n
  cat "$1.log"
}
main_pid() { systemctl show --property=MainPID --value "$1"; }
is_listed() { hvdctl hosts --rendezvous guest | grep guest; }

cat /proc/1/comm
systemctl --version
install_services
await is_listed
job long /tmp/stop &
await grep "rank 1 is running" long.log
agents=$(pgrep --uid trainer --exact hvd-agent)
[[ $(wc -w <<<"$agents") == 2 ]]
for pid in $agents; do grep hvd-agent.service "/proc/$pid/cgroup"; done

before=$(main_pid hvd-agent)
systemctl restart hvd-agent hvd-rendezvous
[[ $(main_pid hvd-agent) != "$before" ]]
kill -KILL "$(main_pid hvd-agent)"
await systemctl is-active hvd-agent
install_services # An upgrade.
await is_listed
before=$(main_pid hvd-agent)$(main_pid hvd-rendezvous)
sleep 35 # Past the watchdogs.
[[ $(main_pid hvd-agent)$(main_pid hvd-rendezvous) == "$before" ]]
[[ $(pgrep --uid trainer --exact hvd-agent) == "$agents" ]]
touch /tmp/stop
wait $!
job later
