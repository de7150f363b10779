# shellcheck shell=bash
for host in 0 1; do ip netns add host$host; done
ip link add eth0 netns host0 type veth peer eth0 netns host1
for host in 0 1; do
  ip -n host$host address add 10.80.0.1$host/24 dev eth0
  ip -n host$host link set lo up
  ip -n host$host link set eth0 up gso_max_segs 1 # So that netem drops single packets.
  tc -n host$host qdisc add dev eth0 root netem delay 10ms 3ms loss 2% rate 200mbit
done
export HOROVOD_SIZE=4 HOROVOD_GLOO_RENDEZVOUS_ADDR=10.80.0.10 HOROVOD_GLOO_RENDEZVOUS_PORT=7000
for transport in gloo tcp; do
  for rank in 0 1 2 3; do
    HVD_TRANSPORT=$transport HVD_JOB_ID=$transport HOROVOD_RANK=$rank \
      HOROVOD_HOSTNAME=host$((rank / 2)) ip netns exec host$((rank / 2)) python3 /share/rank.py &
  done
  for _ in 0 1 2 3; do wait -n; done
  HOROVOD_GLOO_RENDEZVOUS_PORT=7001
done
tc -n host0 -s qdisc show dev eth0
