# Embeds a large index in four slices at once. Run it before keeper.yaml. To change their number, change all three 4s.
apiVersion: batch/v1
kind: Job
metadata:
  name: esfusion-backfill
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimitPerIndex: 6 # a slice that starts again goes on with what is left
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: backfill
          image: esfusion:0.2.0
          command:
            - sh
            - -c
            # Status 1 means that the model refused some documents, which the log lists. Another try would not help.
            - esfusion embed --config /etc/esfusion/config.yaml --slice "$(expr "$JOB_COMPLETION_INDEX" + 1)/4" || [ $? = 1 ]
          envFrom:
            - secretRef: {name: esfusion-keeper, optional: true}
          resources:
            requests: {cpu: "2", memory: 1Gi}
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
