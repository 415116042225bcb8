# Four pods of eight GPUs under Kubeflow's training operator. docs/clusters.md explains it.
#
#   kubectl create configmap flame-recipe --from-file=job.toml --from-file=model.json
#   kubectl create secret generic flame-keys --from-env-file=keys.env   # AWS_*, HF_TOKEN
#   kubectl apply -f pytorchjob.yaml
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: flame
spec:
  nprocPerNode: "8"
  runPolicy:
    # Restarts of containers, counted over all pods. A preemption costs one on each.
    backoffLimit: 40
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # Not ExitCode, which takes status 75 for a lasting failure.
      restartPolicy: OnFailure
      template: &pod
        spec:
          # Between SIGTERM and SIGKILL. It must cover two steps and a save.
          terminationGracePeriodSeconds: 300
          containers:
            - name: pytorch # The operator requires this name.
              image: your-image-with-flame
              workingDir: /recipe
              command:
                - flame
                - train
                - --job.config_file=job.toml
                - --job.dump_folder=/scratch/run
                - --job.max_restarts=3
                - --checkpoint.folder=s3://your-bucket/run
                - --checkpoint.async_mode=async
                - --comm.init_timeout_seconds=1800 # Pods may wait for nodes and images.
              envFrom:
                - secretRef: {name: flame-keys}
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: recipe, mountPath: /recipe}
                - {name: scratch, mountPath: /scratch}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - {name: recipe, configMap: {name: flame-recipe}}
            - {name: scratch, emptyDir: {}}
            - {name: shared-memory, emptyDir: {medium: Memory}} # NCCL needs more than 64 MB.
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *pod
