# One rank in each pod, with no operator, ssh or privileges. First make the job's secret:
#   kubectl create secret generic hvd-train --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: hvd-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: hvd-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hvd-train
spec:
  completionMode: Indexed
  completions: &size 2 # Change HOROVOD_SIZE with it.
  parallelism: *size
  backoffLimit: 0 # A lone replacement could not join.
  template:
    spec:
      subdomain: hvd-train
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: rank
          image: hvd
          command: [python, examples/pytorch_digits.py]
          env:
            - name: HOROVOD_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: HOROVOD_SIZE, value: "2"}
            - {name: HOROVOD_GLOO_RENDEZVOUS_ADDR, value: hvd-train-0.hvd-train}
            - {name: HOROVOD_GLOO_RENDEZVOUS_PORT, value: "7447"}
            - name: HVD_JOB_TOKEN
              valueFrom:
                secretKeyRef: {name: hvd-train, key: token}
            - {name: OMP_NUM_THREADS, value: "1"}
          resources:
            requests: {cpu: 1, memory: 2Gi}
            # limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
