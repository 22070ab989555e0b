# A client of redis.yaml that stays on the overlay. The same annotation works on a namespace.
apiVersion: v1
kind: Pod
metadata:
  name: overlay-client
  namespace: hostlane-example
  labels: {app: client}
  annotations:
    hostlane.io/mode: overlay
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: client
      image: docker.io/library/redis:8
      command: [redis-cli, -h, redis, -r, "-1", -i, "1", ping]
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
