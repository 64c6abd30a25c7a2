# A model behind one address, on CPUs. It passes Kubernetes' schemas, but has never run on a cluster.
# docs/serving/deploying.md explains it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: autodeploy
spec:
  selector:
    matchLabels: {app: autodeploy}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  progressDeadlineSeconds: 1900 # Longer than the start-up probe waits.
  template:
    metadata:
      labels: {app: autodeploy}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /prometheus/metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75 # The pause before the stop, the drain, and time to exit.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: registry.example.com/autodeploy:0.2.0
          args:
            - HuggingFaceTB/SmolLM2-1.7B-Instruct
            - --max-seq-len=8192
            - --drain-seconds=60
            - --probe-port=8001
            - --public-metrics
            - --log-format=json
          env:
            - name: AUTODEPLOY_API_KEY
              valueFrom:
                secretKeyRef: {name: autodeploy, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: autodeploy, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: probes, containerPort: 8001}
          # The limits decide the number of threads and the size of the KV cache.
          resources:
            limits: {cpu: "8", memory: 16Gi}
          startupProbe: # Up to 30 minutes, for the download and the first start.
            httpGet: {path: /ready, port: probes}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /ready, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # The Service must stop sending requests before the server stops taking them.
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}} # For the ranks of tensor parallelism.
---
apiVersion: v1
kind: Service
metadata:
  name: autodeploy
spec:
  selector: {app: autodeploy}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: autodeploy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: autodeploy}
---
# It needs an adapter that serves Prometheus' series as custom metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: autodeploy
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: autodeploy}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: autodeploy_open_requests}
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleDown: # A new replica takes minutes to start, and has no cached prefixes.
      stabilizationWindowSeconds: 600
