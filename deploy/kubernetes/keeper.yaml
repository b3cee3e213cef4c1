# Keeps the vector index up to date, beside the proxy of service.yaml, whose config it reads.
# Build the image with EXTRAS=embed for a local model. Two keepers do no harm, but embed everything twice.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: esfusion-keeper
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: esfusion-keeper}
  template:
    metadata:
      labels: {app.kubernetes.io/name: esfusion-keeper}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: keeper
          image: esfusion:0.2.0
          command: [esfusion, embed, --config, /etc/esfusion/config.yaml, --follow]
          envFrom: # ESFUSION_API_KEY, or ESFUSION_USER and ESFUSION_PASSWORD
            - secretRef: {name: esfusion-keeper, optional: true}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /etc/esfusion, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: esfusion}}
        - {name: tmp, emptyDir: {sizeLimit: 1Gi}}
