# Rendered from deploy/helm/hostlane by `make manifests`. docs/install.md says how to use it.
---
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
    resourceNames: [hostlane-router, hostlane-uninstall]
    verbs: [get, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    resourceNames: [hostlane-uninstall]
    verbs: [get]
  # To say which nodes fail, and why.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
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
# A cleaner on each node. It only rehearses, until the Job has seen every one succeed.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: kube-system
  name: hostlane-uninstall
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: uninstall
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hostlane
      app.kubernetes.io/component: cleaner
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hostlane
        app.kubernetes.io/component: cleaner
        app.kubernetes.io/instance: hostlane
        app.kubernetes.io/version: "0.1.0"
    spec:
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      initContainers:
        - name: clean
          command: [hostlane-router, uninstall]
          args: [--dry-run]
          image: "hostlane:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: HOSTLANE_LOG
              value: info
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: cni-bin, mountPath: /host/cni/bin}
            - {name: cni-conf, mountPath: /host/cni/net.d}
      containers:
        - name: done
          command: [hostlane-router, idle]
          image: "hostlane:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: HOSTLANE_LOG
              value: info
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
      volumes:
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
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
  backoffLimit: 0
  # Within Helm's default timeout, so that a Job which cannot start is never left to start later.
  activeDeadlineSeconds: 270
  ttlSecondsAfterFinished: 600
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
