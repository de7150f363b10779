# Kubeflow's training operator sets RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which init()
# reads with any framework. First make the secret, as for job.yaml.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: hvd-train
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: pytorch
              image: hvd
              command: [python, examples/pytorch_digits.py]
              env:
                - name: HVD_JOB_TOKEN
                  valueFrom:
                    secretKeyRef: {name: hvd-train, key: token}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
    Worker:
      replicas: 3
      restartPolicy: Never
      template: *pod
