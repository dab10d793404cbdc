apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: agent-workspace
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
# A block volume: the store must not be on a network filesystem. Leave room above COWFS_MAX_STORE_SIZE.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: agent-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: agent
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  initContainers:
    - name: own-workspace
      image: localhost/cowfs
      imagePullPolicy: IfNotPresent
      command: [chown, "1000:1000", /workspace]
      volumeMounts:
        - {name: workspace, mountPath: /workspace}
  containers:
    - name: agent
      image: localhost/cowfs
      imagePullPolicy: IfNotPresent
      # Your agent goes in `args`. A `command` would replace the entrypoint, and so leave out cowfs.
      args: [sh, -c, "echo hello > notes.txt && exec sleep infinity"]
      env:
        - {name: COWFS_USER, value: "1000:1000"}
        - {name: COWFS_MAX_STORE_SIZE, value: 5G}
      # Only the entrypoint and the daemon keep these privileges.
      securityContext:
        privileged: true
        runAsUser: 0
      # Kubernetes ignores the image's HEALTHCHECK.
      readinessProbe:
        exec:
          command: [sh, -c, "findmnt --types fuse.cowfs /workspace && stat --file-system /workspace"]
        timeoutSeconds: 10
      volumeMounts:
        - {name: workspace, mountPath: /workspace}
        - {name: store, mountPath: /var/lib/cowfs}
  volumes:
    - name: workspace
      persistentVolumeClaim: {claimName: agent-workspace}
    - name: store
      persistentVolumeClaim: {claimName: agent-store}
