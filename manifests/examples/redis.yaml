# A Redis server and a client that keeps it busy. Nothing here mentions hostlane: it needs no change.
#
#   kubectl apply -f manifests/examples/redis.yaml
#   kubectl hostlane connections -n hostlane-example
apiVersion: v1
kind: Namespace
metadata:
  name: hostlane-example
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: Service
metadata: {name: redis, namespace: hostlane-example}
spec:
  selector: {app: redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: redis, namespace: hostlane-example}
spec:
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
    spec:
      containers:
        - name: redis
          image: docker.io/library/redis:8
          command: [redis-server, --save, "", --protected-mode, "no"]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: client, namespace: hostlane-example}
spec:
  selector:
    matchLabels: {app: client}
  template:
    metadata:
      labels: {app: client}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: client
          image: docker.io/library/redis:8
          # One long connection with a request each second, made again if it breaks.
          command: [sh, -c, "while true; do redis-cli -h redis -r 3600 -i 1 incr visits; sleep 1; done"]
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
