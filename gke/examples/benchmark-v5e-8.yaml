# Times tpu_grpo beside stock Tunix. The results are in its log.
apiVersion: batch/v1
kind: Job
metadata:
  name: tpu-grpo-benchmark
  labels:
    app.kubernetes.io/name: tpu-grpo
spec:
  backoffLimit: 0
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: FailJob
      onExitCodes:
        containerName: trainer
        operator: In
        values:
        - 2
    - action: Ignore
      onExitCodes:
        containerName: trainer
        operator: In
        values:
        - 143
  template:
    spec:
      restartPolicy: Never
      containers:
      - name: trainer
        image: registry.example.com/tpu-grpo:0.2.0
        command:
        - sh
        - -c
        - python -m benchmarks.decode --groups 128 --tokens 257 || failed=1; python -m benchmarks.speed --engine vllm --layers
          30 --groups 8 || failed=1; exit $${failed:-0}
        env: []
        envFrom:
        - secretRef:
            name: tpu-grpo
            optional: true
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          allowPrivilegeEscalation: false
        terminationMessagePolicy: FallbackToLogsOnError
        volumeMounts:
        - name: shm
          mountPath: /dev/shm
        resources:
          requests:
            google.com/tpu: 8
          limits:
            google.com/tpu: 8
      terminationGracePeriodSeconds: 300
      shareProcessNamespace: true
      volumes:
      - name: shm
        emptyDir:
          medium: Memory
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: '2x4'
      tolerations:
      - key: google.com/tpu
        operator: Exists
        effect: NoSchedule
