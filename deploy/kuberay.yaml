# A head that trains nothing, and from zero to eight GPU workers. See docs/use-a-cluster.md.
# Put the image of deploy/Dockerfile in place of both REGISTRY/raysim:0.4.0. Then:
#
#   kubectl apply --filename deploy/kuberay.yaml
#   export RAY_AUTH_TOKEN=$(kubectl get secret raysim --output 'jsonpath={.data.auth_token}' | base64 --decode)
#   kubectl port-forward service/raysim-head-svc 8265
#   raysim doctor --address http://127.0.0.1:8265
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raysim
spec:
  rayVersion: 2.61.0
  # From KubeRay 1.5.1, the operator makes a token, keeps it in a secret with the cluster's name, and gives it to every pod.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: head
            image: REGISTRY/raysim:0.4.0
            env:
              # raysim cannot see into the autoscaler's container. Keep this in step with workerGroupSpecs.
              - {name: RAYSIM_NODE_TYPES, value: "{gpu: {resources: {CPU: 4, GPU: 1}, max_workers: 8}}"}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: REGISTRY/raysim:0.4.0
              resources:
                requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
