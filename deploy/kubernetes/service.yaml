# The proxy as a service of its own, at http://esfusion:9201. Set `upstream` and `image`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: esfusion
data:
  config.yaml: |
    version: 1
    upstream: http://elasticsearch:9200
    limits: # these fit the container's memory limit
      search_bytes: 8388608 # 8 MiB
      buffered_bytes: 16777216 # 16 MiB
    timeouts:
      notice: 10 # a stopping pod is sent requests until every node has heard of it
      drain: 30
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: esfusion
spec:
  # No `replicas`: each apply would undo the autoscaler's choice.
  selector:
    matchLabels: {app.kubernetes.io/name: esfusion}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: esfusion}
    spec:
      terminationGracePeriodSeconds: 45 # more than timeouts.notice and timeouts.drain together
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: esfusion}
      containers:
        - name: esfusion
          image: esfusion:0.2.0
          args: [--config, /etc/esfusion/config.yaml]
          ports:
            - {name: http, containerPort: 9201}
          startupProbe:
            httpGet: {path: /_esfusion/health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150 # time to download a model
          livenessProbe: # not /ready: a restart does not mend the cluster
            httpGet: {path: /_esfusion/health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /_esfusion/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 4 # it waits about 2 seconds for the cluster
          resources: # one worker, which can use one core
            requests: {cpu: 500m, memory: 512Mi}
            limits: {cpu: "1", memory: 1536Mi} # with room for the first start of a local model
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/esfusion, readOnly: true} # a subPath would never update
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: esfusion}}
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: esfusion
spec:
  selector: {app.kubernetes.io/name: esfusion}
  ports:
    - {name: http, port: 9201, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: esfusion
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: esfusion}
  maxUnavailable: 1
  # No pod is ready while the cluster is down, and that must not block the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: esfusion
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: esfusion}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 80}
