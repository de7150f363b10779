# Like job.yaml, but the job outlives the loss of a pod. The other pods' ranks then fail, Kubernetes
# restarts all of them, and they resume from the state folder. First make the job's secret:
#   kubectl create secret generic hvd-resuming --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: Service
metadata:
  name: hvd-resuming
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: hvd-resuming
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: hvd-resuming
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi} # Three commits.
---
apiVersion: batch/v1
kind: Job
metadata:
  name: hvd-resuming
spec:
  completionMode: Indexed
  completions: &size 2 # Change HOROVOD_SIZE with it.
  parallelism: *size
  backoffLimit: 20 # Each loss counts once for each pod.
  podReplacementPolicy: Failed # Two pods must never be the same rank.
  template:
    spec:
      subdomain: hvd-resuming
      restartPolicy: OnFailure
      terminationGracePeriodSeconds: 120 # To write the last commit.
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: hvd-resuming}
      containers:
        - name: rank
          image: hvd
          command: [python, examples/pytorch_elastic.py]
          env:
            - name: HOROVOD_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: HOROVOD_SIZE, value: "2"}
            - {name: HOROVOD_GLOO_RENDEZVOUS_ADDR, value: hvd-resuming-0.hvd-resuming}
            - {name: HOROVOD_GLOO_RENDEZVOUS_PORT, value: "7447"}
            - name: HVD_JOB_TOKEN
              valueFrom:
                secretKeyRef: {name: hvd-resuming, key: token}
            - {name: HVD_STATE_DIR, value: /state}
            - {name: OMP_NUM_THREADS, value: "1"}
          volumeMounts:
            - {name: state, mountPath: /state}
          resources:
            requests: {cpu: 1, memory: 2Gi}
            # limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
