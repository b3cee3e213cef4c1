# The proxy inside your application's pod, at http://127.0.0.1:9201. Set `upstream` and both images.
apiVersion: v1
kind: ConfigMap
metadata:
  name: esfusion-sidecar
data:
  config.yaml: |
    version: 1
    upstream: http://elasticsearch:9200
    playground: false # which is otherwise on, since a sidecar listens on loopback
    limits: # these fit the container's memory limit
      search_bytes: 4194304 # 4 MiB
      buffered_bytes: 8388608 # 8 MiB
    timeouts:
      drain: 5 # short, since its only caller has stopped by then
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: your-app
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: your-app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: your-app}
    spec:
      terminationGracePeriodSeconds: 40 # 30 for the application, and then more than timeouts.drain
      initContainers:
        - name: esfusion
          image: esfusion:0.2.0
          restartPolicy: Always # a native sidecar: it starts before the application and stops after it
          args: [--config, /etc/esfusion/config.yaml, --host, 127.0.0.1]
          # The kubelet's httpGet cannot reach loopback. There is no readiness probe, and neither of these asks the
          # cluster, so its outage leaves the pod ready.
          startupProbe:
            exec: {command: [python, -IS, /opt/esfusion/health.py, "9201"]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150 # time to download a model
          livenessProbe:
            exec: {command: [python, -IS, /opt/esfusion/health.py, "9201"]}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1536Mi} # with room for the first start of a local model
          securityContext: &restricted
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: esfusion-config, mountPath: /etc/esfusion, readOnly: true} # a subPath would never update
            - {name: esfusion-tmp, mountPath: /tmp}
      containers:
        - name: app
          image: your-app:1.0
          env:
            - {name: ELASTICSEARCH_URL, value: "http://127.0.0.1:9201"} # or whatever your application reads
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 256Mi}
          securityContext: *restricted
      volumes:
        - {name: esfusion-config, configMap: {name: esfusion-sidecar}}
        - {name: esfusion-tmp, emptyDir: {sizeLimit: 1Gi}}
