# One run a night on Kubernetes, from the image that deployments/Dockerfile builds.
#   kubectl create configmap nightrec --from-file nightrec.toml    # with its store in S3
#   kubectl create secret generic nightrec --from-env-file FILE    # AWS_*, and each url_env
#   kubectl apply --filename deployments/cronjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: nightrec
spec:
  # Kubernetes skips a local time that daylight saving removes. No zone removes or repeats 04:00.
  schedule: "0 4 * * *"
  timeZone: Etc/UTC # The config's time zone.
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 43200
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 43200
      # A crash or an outage exits with 1 and is retried. A wrong config, bad data or a refusal is not.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: { containerName: nightrec, operator: In, values: [2, 3, 4] }
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            fsGroup: 65534
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: nightrec
              image: nightrec # Put your registry and tag here.
              args: [run, /etc/nightrec/nightrec.toml]
              envFrom:
                - secretRef: { name: nightrec }
              resources: # Enough for 10 million events: see docs/scaling.md.
                requests: { cpu: "2", memory: 6Gi }
                limits: { cpu: "2", memory: 6Gi }
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: config, mountPath: /etc/nightrec, readOnly: true }
                - { name: scratch, mountPath: /tmp }
          volumes:
            - { name: config, configMap: { name: nightrec } }
            - { name: scratch, emptyDir: {} }
