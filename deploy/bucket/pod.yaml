# An agent with no persistent volume: its files and their history follow it from node to node in a bucket.
apiVersion: v1
kind: Pod
metadata:
  name: agent
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  # The upload has to fit in this.
  terminationGracePeriodSeconds: 600
  initContainers:
    - name: own-workspace
      image: localhost/cowfs
      imagePullPolicy: IfNotPresent
      command: [chown, "1000:1000", /workspace]
      volumeMounts:
        - {name: workspace, mountPath: /workspace}
    # A sidecar (Kubernetes 1.29) starts before the agent, and is stopped only once the agent has exited.
    - name: bucket
      image: localhost/cowfs-bucket
      imagePullPolicy: IfNotPresent
      restartPolicy: Always
      args: [sidecar, "s3:sandboxes/agent"]
      # RCLONE_CONFIG_S3_TYPE=s3, and likewise _PROVIDER, _ENDPOINT, _ACCESS_KEY_ID and _SECRET_ACCESS_KEY.
      # The agent's container never sees them.
      envFrom:
        - secretRef: {name: bucket}
      startupProbe:
        exec:
          command: [test, -e, /tmp/ready]
        periodSeconds: 1
        failureThreshold: 3600
      volumeMounts:
        - {name: workspace, mountPath: /workspace}
        - {name: store, mountPath: /var/lib/cowfs}
  containers:
    - name: agent
      image: localhost/cowfs
      imagePullPolicy: IfNotPresent
      args: [sh, -c, "date >> notes.txt && exec sleep infinity"]
      env:
        - {name: COWFS_USER, value: "1000:1000"}
      securityContext:
        privileged: true
        runAsUser: 0
      volumeMounts:
        - {name: workspace, mountPath: /workspace}
        - {name: store, mountPath: /var/lib/cowfs}
  volumes:
    - {name: workspace, emptyDir: {}}
    - {name: store, emptyDir: {}}
