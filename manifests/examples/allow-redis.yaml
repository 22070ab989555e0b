# Lets the client reach Redis again after default-deny.yaml. Both ends must allow a connection.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: client-to-redis, namespace: hostlane-example}
spec:
  podSelector:
    matchLabels: {app: client}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app: redis}
      ports:
        - port: redis
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: redis-from-client, namespace: hostlane-example}
spec:
  podSelector:
    matchLabels: {app: redis}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: client}
      ports:
        - port: redis
