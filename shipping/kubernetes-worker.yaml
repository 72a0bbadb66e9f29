# A worker that lends one GPU to tuning for six hours, inside vLLM's own image.
# Push the image of the Dockerfile where the cluster can pull it, and name it below. The Secret `trimtab`
# holds TRIMTAB_DATABASE_URL, TRIMTAB_BROKER_URL and, for gated models, HF_TOKEN.
apiVersion: batch/v1
kind: Job
metadata:
  name: trimtab-worker
spec:
  parallelism: 1
  activeDeadlineSeconds: 21600
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      initContainers:
        - name: wheel
          image: trimtab
          command: [cp, -r, /wheel/., /trimtab/]
          volumeMounts:
            - {name: trimtab, mountPath: /trimtab}
      containers:
        - name: worker
          image: vllm/vllm-openai:v0.33.0
          command: [sh, -ec]
          # Trimtab gets an environment of its own, and finds the image's vllm on the PATH.
          args:
            - |
              python3 -m pip install --quiet --upgrade --target /trimtab/uv uv
              /trimtab/uv/bin/uv venv --allow-existing --python python3 /trimtab/venv
              /trimtab/uv/bin/uv pip install --python /trimtab/venv --constraint /trimtab/constraints.txt /trimtab/*.whl
              exec /trimtab/venv/bin/trimtab worker
          envFrom:
            - secretRef: {name: trimtab}
          env:
            - {name: TRIMTAB_HOME, value: /trimtab/home}
            - {name: TRIMTAB_CACHE, value: /trimtab/cache}
            # The Job ends, so no endpoint may come to depend on it.
            - {name: TRIMTAB_SERVES, value: "false"}
          resources:
            limits: {nvidia.com/gpu: 1}
            requests: {cpu: "8", memory: 64Gi}
          volumeMounts:
            - {name: trimtab, mountPath: /trimtab}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: trimtab, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
