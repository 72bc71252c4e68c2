# A nightly job and its Dask cluster. Set the image and the bucket, cluster the input once, and create the secret:
#   kubectl create secret generic bigfkc-storage --from-env-file=storage.env
apiVersion: v1
kind: ConfigMap
metadata: {name: bigfkc-job}
data:
  job.toml: |
    result = "s3://example-bucket/clusters.zarr"
    memory = "2GiB"
    patience = 300

    [[step]]
    command = "append"
    fail_on_drift = true

    [[step]]
    command = "export"
    file = "s3://example-bucket/labels/{date}.parquet"
    keep = ["id"]
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: bigfkc}
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 8
      activeDeadlineSeconds: 72000 # every retry falls on the same {date}
      podFailurePolicy:
        rules:
          # Pre-emption costs no attempt. Status 75 and a kill are retried, and resume. Drift (3) is not.
          - action: Ignore
            onPodConditions: [{type: DisruptionTarget, status: "True"}]
          - action: FailJob
            onExitCodes: {containerName: job, operator: In, values: [1, 2, 3]}
      template:
        metadata:
          labels: {app: bigfkc, role: job}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 10001}
          containers:
            - name: job
              image: bigfkc:0.3.0
              command: [bigfkc, run, /etc/bigfkc/job.toml, --log-format, json, --json]
              env: [{name: DASK_SCHEDULER_ADDRESS, value: "tcp://bigfkc-scheduler:8786"}]
              envFrom: [{secretRef: {name: bigfkc-storage}}]
              resources:
                requests: {cpu: "1", memory: 2560Mi}
                limits: {memory: 2560Mi}
              volumeMounts: [{name: job, mountPath: /etc/bigfkc, readOnly: true}]
          volumes: [{name: job, configMap: {name: bigfkc-job}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: bigfkc-scheduler}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: bigfkc, role: scheduler}
  template:
    metadata:
      labels: {app: bigfkc, role: scheduler}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: scheduler
          image: bigfkc:0.3.0
          command: [dask, scheduler, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          readinessProbe: {tcpSocket: {port: 8786}}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: bigfkc-scheduler}
spec:
  selector: {app: bigfkc, role: scheduler}
  ports: [{port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: bigfkc-worker}
spec:
  replicas: 4
  selector:
    matchLabels: {app: bigfkc, role: worker}
  template:
    metadata:
      labels: {app: bigfkc, role: worker}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: worker
          image: bigfkc:0.3.0
          command: [dask, worker, "tcp://bigfkc-scheduler:8786", --nthreads, "2", --memory-limit, 3GiB, --no-dashboard]
          envFrom: [{secretRef: {name: bigfkc-storage}}]
          resources:
            requests: {cpu: "2", memory: 3Gi}
            limits: {memory: 3Gi}
---
# A scheduler runs any code that reaches it. This needs a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: bigfkc}
spec:
  podSelector:
    matchLabels: {app: bigfkc}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: bigfkc}}}]
