# Rendered from deploy/helm/hostlane by `make manifests`. docs/install.md says how to use it.
---
# Turns each router into a cleaner of its node, and waits until all have finished.
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: kube-system
  name: hostlane-uninstall
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: uninstall
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-system
  name: hostlane-uninstall
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: uninstall
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [hostlane-router]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  name: hostlane-uninstall
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: uninstall
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: hostlane-uninstall
subjects:
  - kind: ServiceAccount
    name: hostlane-uninstall
    namespace: kube-system
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: kube-system
  name: hostlane-uninstall
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: uninstall
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hostlane
        app.kubernetes.io/component: uninstall
        app.kubernetes.io/instance: hostlane
        app.kubernetes.io/version: "0.1.0"
    spec:
      serviceAccountName: hostlane-uninstall
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - effect: NoSchedule
          key: node.kubernetes.io/not-ready
          operator: Exists
        - effect: NoSchedule
          key: node.kubernetes.io/network-unavailable
          operator: Exists
        - effect: NoSchedule
          key: node.cloudprovider.kubernetes.io/uninitialized
          operator: Exists
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
          operator: Exists
        - key: CriticalAddonsOnly
          operator: Exists
      hostNetwork: true
      restartPolicy: Never
      containers:
        - name: uninstall
          command: [hostlane-controller, uninstall]
          image: "hostlane:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: HOSTLANE_LOG
              value: info
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
