#!/bin/bash
# Installs or upgrades hvd's standing services on this host. See docs/services.md.
set -euo pipefail
umask 022

usage() {
  cat <<'END'
usage: install.sh --certificates FOLDER [FLAG...]
  --certificates FOLDER  what `hvdctl certificates FOLDER` wrote
  --rendezvous HOST      where the cluster's rendezvous runs
  --serve-rendezvous     it runs on this host
  --slots N              the ranks that this host offers; by default its GPUs, or 1
  --metrics ADDRESS      serve Prometheus metrics there, such as :9447
  --python PROGRAM       the Python that has hvd installed; by default python3
  --root FOLDER          only write the files, below that folder
END
}

fail() {
  echo "install: $1" >&2
  exit 1
}

words=$(getopt -n install -o h \
  -l help,certificates:,rendezvous:,serve-rendezvous,slots:,metrics:,python:,root: -- "$@") || exit 2
eval set -- "$words"
certificates='' python=python3 root='' roles=(node user) units=(hvd-agent)
declare -A settings=()
while [[ $1 != -- ]]; do
  case $1 in
    -h | --help) usage && exit ;;
    --certificates) certificates=$2 && shift ;;
    --rendezvous) settings[HVD_RENDEZVOUS]=$2 && shift ;;
    --slots) settings[HVD_SLOTS]=$2 && shift ;;
    --metrics) settings[HVD_METRICS_ADDRESS]=$2 && shift ;;
    --python) python=$2 && shift ;;
    --root) root=$2 && shift ;;
    --serve-rendezvous) roles+=(rendezvous) units+=(hvd-rendezvous) ;;
  esac
  shift
done
[[ $# == 1 && $certificates ]] || { usage >&2 && exit 2; }
[[ $root || $EUID == 0 ]] || fail "run it as root"
[[ ${settings[HVD_SLOTS]:-0} =~ ^[0-9]+$ ]] || fail "--slots must be a whole number"
for role in "${roles[@]}"; do
  [[ -r $certificates/$role.pem ]] || fail "can't read $certificates/$role.pem"
done
package=$("$python" -Ic 'import horovod; print(horovod.__path__[0])' 2>/dev/null) || true
[[ -x $package/bin/hvd-agent ]] || fail "$python does not have hvd; name one that has with --python"

# Copies, because root must not run programs that a user can change. `install` replaces a file
# without writing to it, so running jobs keep the old one.
for folder in bin lib; do
  find "$package/$folder" -maxdepth 1 -type f -exec install -Dt "$root/opt/hvd/$folder" {} +
done
for role in "${roles[@]}"; do
  [[ $role == user ]] && mode=644 || mode=600
  [[ $certificates -ef $root/etc/hvd ]] || install -Dm "$mode" -t "$root/etc/hvd" "$certificates/$role.pem"
  chmod "$mode" "$root/etc/hvd/$role.pem"
done
touch "$root/etc/hvd/hvd.env"
for name in "${!settings[@]}"; do
  sed -i "/^$name=/d" "$root/etc/hvd/hvd.env"
  echo "$name=${settings[$name]}" >>"$root/etc/hvd/hvd.env"
done
for unit in "${units[@]}"; do
  install -Dm 644 -t "$root/etc/systemd/system" "$(dirname "$0")/$unit".{service,socket}
done
systemctl --root="${root:-/}" --quiet enable "${units[@]/%/.socket}" hvd-agent.service
[[ $root ]] && exit
systemctl daemon-reload
systemctl start "${units[@]/%/.socket}"
systemctl restart "${units[@]/%/.service}"
