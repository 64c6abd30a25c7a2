# A RayService for KubeRay 1.5 or later: one to eight replicas, each on one GPU, on workers that are added as needed.
# It has been checked against KubeRay's schema, and has never run on Kubernetes.
#
# Replace IMAGE with an image that has "autodeploy[ray]", make the key, and apply it:
#   kubectl create secret generic autodeploy --from-literal=api-key=KEY
#   kubectl apply -f ray_service.yaml
# The API is then on port 8000 of the service autodeploy-serve-svc. KubeRay itself gives each pod its liveness and
# readiness probes, and a worker is ready only once Serve's proxy answers there.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: autodeploy
spec:
  serveConfigV2: |
    applications:
      - name: llm
        import_path: autodeploy.ray_serve:build_app
        route_prefix: /
        args:
          model: Qwen/Qwen3-8B
          host: 0.0.0.0
          device: cuda
          num_threads: 4
          max_seq_len: 32768
          min_replicas: 1
          max_replicas: 8
          drain_seconds: 60
        deployments:
          - name: Front # On the head, so that it is not lost with a worker.
            ray_actor_options:
              num_cpus: 0
              resources: {"node:__internal_head__": 0.001}
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # No replica runs here.
      template:
        spec:
          containers:
            - name: ray-head
              image: IMAGE
              env: &environment
                - name: AUTODEPLOY_API_KEY
                  valueFrom:
                    secretKeyRef: {name: autodeploy, key: api-key}
                - name: RAY_USAGE_STATS_ENABLED
                  value: "0"
                - name: RAY_SERVE_ENABLE_HA_PROXY # Streams cost less through it than through Serve's own proxy.
                  value: "1"
              resources:
                limits: {cpu: "4", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 90
            containers:
              - name: ray-worker
                image: IMAGE
                env: *environment
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
