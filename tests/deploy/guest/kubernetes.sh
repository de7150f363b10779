# shellcheck shell=bash
# A cluster of one node, with the image that docker.sh has built.
export patience=600
mkdir -p /etc/cni/net.d /opt/kubernetes
cp /share/kubernetes/* /opt/kubernetes
export PATH=/opt/kubernetes:$PATH KUBECONFIG=/root/kubeconfig
serve() { systemd-run --quiet --unit="$1" --property=Restart=always "/opt/kubernetes/$1" "${@:2}"; }
trap 'kubectl get pods -A -o wide; kubectl get events -A; journalctl -n 40 -u kubelet' EXIT

cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/pause:latest"
cni.bin_dir = "/usr/lib/cni"
END
cat >/etc/cni/net.d/pods.conf <<END
{"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.81.0.0/24"}}
END
modprobe br_netfilter
systemctl start docker
docker import --change 'CMD ["/busybox", "sleep", "1d"]' /share/pause.tar pause
docker save pause | ctr -n k8s.io images import -
systemctl stop docker.socket docker
iptables -P FORWARD ACCEPT
ctr -n k8s.io images import /share/image.tar

openssl ecparam -genkey -name prime256v1 -out accounts.key
echo "secret,admin,1,system:masters" >tokens
cat >kubeconfig <<END
{"clusters": [{"name": "c", "cluster": {"server": "https://10.79.0.1:6443",
                                        "certificate-authority": "/root/apiserver.crt"}}],
 "users": [{"name": "u", "user": {"token": "secret"}}],
 "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}], "current-context": "x"}
END
cat >kubelet.json <<END
{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
 "clusterDNS": ["10.79.0.1"], "clusterDomain": "cluster.local", "resolvConf": "",
 "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
 "authorization": {"mode": "AlwaysAllow"}, "runtimeRequestTimeout": "10m",
 "registerWithTaints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]}
END
serve etcd --unsafe-no-fsync --data-dir=/run/etcd
serve kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=10.79.0.1 \
  --service-cluster-ip-range=10.82.0.0/24 --disable-admission-plugins=ServiceAccount \
  --cert-dir=/root --token-auth-file=/root/tokens --service-account-issuer=https://localhost \
  --service-account-key-file=/root/accounts.key --service-account-signing-key-file=/root/accounts.key
await kubectl get --raw=/readyz
config=--kubeconfig=$KUBECONFIG
serve kube-controller-manager "$config" --leader-elect=false --secure-port=0 \
  --controllers=job,deployment,replicaset,daemonset,endpointslice,nodelifecycle \
  --node-monitor-grace-period=10m
serve kube-scheduler "$config" --leader-elect=false --secure-port=0
serve kubelet "$config" --config=/root/kubelet.json --node-ip=10.79.0.1
serve kube-proxy "$config" --conntrack-max-per-core=0
await kubectl wait --for=condition=Ready node/guest

# Neither registry has a cluster DNS, so dnsmasq is told the names that one would serve.
touch /run/names
dnsmasq --listen-address=10.79.0.1 --bind-interfaces --no-resolv --no-hosts --addn-hosts=/run/names \
  --local=/#/ --pid-file=/run/dnsmasq.pid
publish() {
  cat >>/run/names
  kill -HUP "$(cat /run/dnsmasq.pid)"
}

kubectl create namespace hvd
hvdctl certificates certificates
kubectl -n hvd create secret generic hvd-certificates --from-file=certificates
kubectl apply -f /share/agents.json
kubectl -n hvd get service rendezvous -o 'jsonpath={.spec.clusterIP} rendezvous.hvd.svc.cluster.local{"\n"}' | publish
# Only the DaemonSet tolerates a GPU node's taint.
await kubectl -n hvd wait --for=jsonpath='{.status.phase}'=Running pod -l app.kubernetes.io/name=hvd-agent
kubectl taint node guest nvidia.com/gpu-
is_registered() { kubectl -n hvd logs daemonset/agent | grep registered; }
await is_registered
await kubectl -n hvd wait --for=condition=Ready pod --all

first_pod() {
  kubectl get endpointslices -l "kubernetes.io/service-name=$1" \
    -o "jsonpath={.items[*].endpoints[?(@.hostname==\"$1-0\")].addresses[0]}" | grep .
}
start_job() {
  kubectl create secret generic "$1" --from-literal=token="$(openssl rand -hex 32)"
  kubectl apply -f "/share/$2.json"
  await first_pod "$1"
  echo "$(first_pod "$1") $1-0.$1.default.svc.cluster.local" | publish
}
logs() { kubectl logs "--selector=batch.kubernetes.io/job-name=$1"; }
start_job hvd-train job
await kubectl wait --for=condition=Complete job/hvd-train
logs hvd-train

install -d -o 1000 /run/state
start_job hvd-resuming resuming-job
has_committed() { logs hvd-resuming | grep -E "rank 0 has committed ([4-9]|[0-9]{2,})$"; }
await has_committed
kubectl delete pod --wait=false \
  --selector=batch.kubernetes.io/job-name=hvd-resuming,batch.kubernetes.io/job-completion-index=1
await kubectl wait --for=condition=Complete job/hvd-resuming
logs hvd-resuming
trap - EXIT
