# A standing agent on every node, and their rendezvous. Their namespace must allow host access.
#   hvdctl certificates certificates
#   kubectl create namespace hvd
#   kubectl -n hvd create secret generic hvd-certificates --from-file=certificates
apiVersion: v1
kind: Service
metadata: {name: rendezvous, namespace: hvd}
spec:
  selector: {app.kubernetes.io/name: hvd-rendezvous}
  ports:
    - port: 7447
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: rendezvous, namespace: hvd}
spec:
  replicas: 1
  strategy: {type: Recreate} # Two at once would each get half of a job.
  selector:
    matchLabels: &labels {app.kubernetes.io/name: hvd-rendezvous}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rendezvous
          image: hvd
          command: [hvd-agent, rendezvous]
          readinessProbe:
            tcpSocket: {port: 7447}
          volumeMounts:
            - {name: certificates, mountPath: /etc/hvd, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: certificates
          secret:
            secretName: hvd-certificates
            items:
              - {key: rendezvous.pem, path: rendezvous.pem, mode: 0440}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent, namespace: hvd}
spec:
  selector:
    matchLabels: &labels {app.kubernetes.io/name: hvd-agent}
  updateStrategy: {type: OnDelete} # Jobs' agents run in this pod, and would end with it.
  template:
    metadata:
      labels: *labels
    spec:
      hostNetwork: true # Tensors bypass the pod network.
      hostPID: true # Agents tell a killed rank from a stopped one.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists} # Clouds taint their GPU nodes with this.
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      containers:
        - name: agent
          image: hvd
          command: [hvd-agent, node]
          env:
            - name: HVD_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: HVD_RENDEZVOUS, value: rendezvous.hvd.svc}
            - {name: HVD_HEALTH_ADDRESS, value: ":7448"}
            - {name: HVD_METRICS_ADDRESS, value: ":9447"}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          ports:
            - {name: metrics, containerPort: 9447}
          readinessProbe:
            grpc: {port: 7448}
          volumeMounts:
            - {name: socket, mountPath: /run/hvd}
            - {name: certificates, mountPath: /etc/hvd, readOnly: true}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [SETUID, SETGID]}
      volumes:
        - name: socket
          hostPath: {path: /run/hvd, type: DirectoryOrCreate}
        - name: certificates
          secret:
            secretName: hvd-certificates
            items:
              - {key: node.pem, path: node.pem, mode: 0400}
              - {key: user.pem, path: user.pem, mode: 0400}
