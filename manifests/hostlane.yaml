# Rendered from deploy/helm/hostlane by `make manifests`. docs/install.md says how to use it.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  namespace: kube-system
  name: hostlane-controller
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: hostlane
      app.kubernetes.io/component: controller
---
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: kube-system
  name: hostlane-controller
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
---
# The router has no role: its token only proves to the controller which node it runs on.
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: kube-system
  name: hostlane-router
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostlane-controller
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies/status]
    verbs: [patch]
  # To keep the scheduler from a node whose router has gone.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  # To register the API that the CLI asks. The role owns it, so that it goes when the role does.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.hostlane.io]
    verbs: [get, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [hostlane-view]
    verbs: [get]
  # To know the API server when it calls.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]
  # To learn which node a router speaks for.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostlane-capture
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: capture
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [hostlane.io]
    resources: ["captures"]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostlane-drain
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: drain
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [hostlane.io]
    resources: ["drains"]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostlane-operator
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [hostlane.io]
    resources: ["flows","routers"]
    verbs: [get]
  # To find the routers, and the nodes that should have one.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hostlane-view
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: view
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [hostlane.io]
    resources: ["flows"]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hostlane-controller
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: hostlane-controller
subjects:
  - kind: ServiceAccount
    name: hostlane-controller
    namespace: kube-system
---
# The controller keeps its certificate authority in a Secret, and the public half in a ConfigMap.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-system
  name: hostlane-controller
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
rules:
  # It creates by server-side apply, the one way in which RBAC can limit that by name.
  - apiGroups: [""]
    resources: [configmaps, secrets]
    resourceNames: [hostlane-ca]
    verbs: [get, create, patch]
  # The Secret is immutable, so a damaged one must be replaced.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hostlane-ca]
    verbs: [delete]
  # To tell an uninstall from a fault.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [hostlane-router]
    verbs: [get]
  # The account owns both, so that they go when it does.
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [hostlane-controller]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  name: hostlane-controller
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: hostlane-controller
subjects:
  - kind: ServiceAccount
    name: hostlane-controller
    namespace: kube-system
---
apiVersion: v1
kind: Service
metadata:
  namespace: kube-system
  name: hostlane-controller
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
  ports:
    # Fixed, because a router reads it only when it starts. controller.port is the target.
    - {name: grpc, port: 9640, targetPort: grpc}
    - {name: api, port: 443, targetPort: api}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: kube-system
  name: hostlane-router
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: router
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hostlane
      app.kubernetes.io/component: router
  minReadySeconds: 0
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/component: router
        app.kubernetes.io/instance: hostlane
        app.kubernetes.io/name: hostlane
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: hostlane-router
      priorityClassName: "system-node-critical"
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      # The controller's address comes from the environment, since DNS needs the pod network.
      enableServiceLinks: true
      terminationGracePeriodSeconds: 10
      containers:
        - name: router
          command: [hostlane-router]
          args:
            - run
            - --mode=unset
            - --peer-port=9641
            - --replica-port=9640
            - --http-address=[::]:9642
            - --vxlan-port=4789
            - --masquerade=true
            - --shortcut=true
            - --flows=true
            - --flow-log=false
            - --lane-ports=61000-64999
            - --max-pod-sockets=16384
            - --max-pod-buffer-mib=256
            - --keepalive-seconds=120
            - --halt-on-loss=true
            - --deny-action=drop
            - "--nri-socket=/host/nri/nri.sock"
          image: "hostlane:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: HOSTLANE_LOG
              value: info
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: REVISION
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['controller-revision-hash']"}
          ports:
            - {name: peer, containerPort: 9641}
            - {name: http, containerPort: 9642}
          startupProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: state, mountPath: /var/lib/hostlane}
            - {name: run, mountPath: /run/hostlane}
            - {name: cni-bin, mountPath: /host/cni/bin}
            - {name: cni-conf, mountPath: /host/cni/net.d}
            - {name: nri, mountPath: /host/nri}
            - {name: ca, mountPath: /etc/hostlane/ca, readOnly: true}
            - {name: token, mountPath: /etc/hostlane/token, readOnly: true}
      volumes:
        - name: cni-bin
          hostPath: {path: "/opt/cni/bin", type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: "/etc/cni/net.d", type: DirectoryOrCreate}
        - name: nri
          hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}
        - name: run
          hostPath: {path: "/run/hostlane", type: DirectoryOrCreate}
        - name: state
          hostPath: {path: "/var/lib/hostlane", type: DirectoryOrCreate}
        # The controller creates this when it first starts.
        - name: ca
          configMap: {name: hostlane-ca}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: hostlane, expirationSeconds: 3600}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  namespace: kube-system
  name: hostlane-controller
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: controller
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  minReadySeconds: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: hostlane
      app.kubernetes.io/component: controller
  # A replica holds its node's ports, so a small cluster has no room for an extra one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
        app.kubernetes.io/instance: hostlane
        app.kubernetes.io/name: hostlane
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: hostlane-controller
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
      # The pod network needs the controller first.
      hostNetwork: true
      terminationGracePeriodSeconds: 10
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - labelSelector:
              matchLabels:
                app.kubernetes.io/component: controller
                app.kubernetes.io/name: hostlane
            topologyKey: kubernetes.io/hostname
      containers:
        - name: controller
          command: [hostlane-controller]
          args:
            - run
            - --port=9640
            - --api-port=9644
            - --http-address=[::]:9643
            - --default-mode=lane
            - --router-service-account=hostlane-router
            - --native-runtime-classes=runc,crun,nvidia
            - --authority-step-seconds=300
          image: "hostlane:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: HOSTLANE_LOG
              value: info
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: grpc, containerPort: 9640}
            - {name: api, containerPort: 9644}
            - {name: http, containerPort: 9643}
          startupProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile: {type: RuntimeDefault}
---
# A mistyped limit would be no limit, so the API server refuses it. A value that does not change is not judged.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hostlane-limits
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: limits
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings, namespaces, namespaces/status, namespaces/finalize]
  variables:
    - name: new
      expression: object.metadata.?annotations.orValue({})
    - name: old
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    - expression: >-
        !('hostlane.io/connection-bandwidth' in variables.new)
        || variables.new[?'hostlane.io/connection-bandwidth'] == variables.old[?'hostlane.io/connection-bandwidth']
        || [variables.new['hostlane.io/connection-bandwidth'].trim()].all(value, value.matches(r'^\+?[0-9.]{1,20}([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$') && isQuantity(value) && quantity(value).compareTo(quantity('1k')) >= 0 && quantity(value).compareTo(quantity('1P')) <= 0)
      message: "hostlane.io/connection-bandwidth must be bits per second as a quantity from 1k to 1P, such as 100M"
    - expression: >-
        !('hostlane.io/dscp' in variables.new)
        || variables.new[?'hostlane.io/dscp'] == variables.old[?'hostlane.io/dscp']
        || [variables.new['hostlane.io/dscp'].trim()].all(value, value.upperAscii().matches(r'^(EF|LE|CS[0-7]|AF[1-4][1-3]|\+?0*([1-5]?[0-9]|6[0-3]))$'))
      message: "hostlane.io/dscp must be a number from 0 to 63, or a class such as EF, AF21, CS1 or LE"
    - expression: >-
        !('hostlane.io/max-connections' in variables.new)
        || variables.new[?'hostlane.io/max-connections'] == variables.old[?'hostlane.io/max-connections']
        || [variables.new['hostlane.io/max-connections'].trim()].all(value, value.matches(r'^\+?0*([0-9]{1,6}|1000000)$'))
      message: "hostlane.io/max-connections must be a whole number from 0 to 1000000"
    - expression: >-
        !('hostlane.io/max-egress-bandwidth' in variables.new)
        || variables.new[?'hostlane.io/max-egress-bandwidth'] == variables.old[?'hostlane.io/max-egress-bandwidth']
        || [variables.new['hostlane.io/max-egress-bandwidth'].trim()].all(value, value.matches(r'^\+?[0-9.]{1,20}([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$') && isQuantity(value) && quantity(value).compareTo(quantity('1k')) >= 0 && quantity(value).compareTo(quantity('1P')) <= 0)
      message: "hostlane.io/max-egress-bandwidth must be bits per second as a quantity from 1k to 1P, such as 100M"
    - expression: >-
        !('hostlane.io/max-ingress-bandwidth' in variables.new)
        || variables.new[?'hostlane.io/max-ingress-bandwidth'] == variables.old[?'hostlane.io/max-ingress-bandwidth']
        || [variables.new['hostlane.io/max-ingress-bandwidth'].trim()].all(value, value.matches(r'^\+?[0-9.]{1,20}([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$') && isQuantity(value) && quantity(value).compareTo(quantity('1k')) >= 0 && quantity(value).compareTo(quantity('1P')) <= 0)
      message: "hostlane.io/max-ingress-bandwidth must be bits per second as a quantity from 1k to 1P, such as 100M"
    - expression: >-
        !('kubernetes.io/egress-bandwidth' in variables.new)
        || variables.new[?'kubernetes.io/egress-bandwidth'] == variables.old[?'kubernetes.io/egress-bandwidth']
        || [variables.new['kubernetes.io/egress-bandwidth'].trim()].all(value, value.matches(r'^\+?[0-9.]{1,20}([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$') && isQuantity(value) && quantity(value).compareTo(quantity('1k')) >= 0 && quantity(value).compareTo(quantity('1P')) <= 0)
      message: "kubernetes.io/egress-bandwidth must be bits per second as a quantity from 1k to 1P, such as 100M"
    - expression: >-
        !('kubernetes.io/ingress-bandwidth' in variables.new)
        || variables.new[?'kubernetes.io/ingress-bandwidth'] == variables.old[?'kubernetes.io/ingress-bandwidth']
        || [variables.new['kubernetes.io/ingress-bandwidth'].trim()].all(value, value.matches(r'^\+?[0-9.]{1,20}([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$') && isQuantity(value) && quantity(value).compareTo(quantity('1k')) >= 0 && quantity(value).compareTo(quantity('1P')) <= 0)
      message: "kubernetes.io/ingress-bandwidth must be bits per second as a quantity from 1k to 1P, such as 100M"
---
# Some platforms let a team edit its own Namespace. A ceiling is for those who may edit them all.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hostlane-ceilings
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: ceilings
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [namespaces, namespaces/status, namespaces/finalize]}
  validations:
    - expression: >-
        ['hostlane.io/allow-lane', 'hostlane.io/max-egress-bandwidth', 'hostlane.io/max-ingress-bandwidth'].all(key,
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
        || ['patch', 'update'].exists(verb, authorizer.group('').resource('namespaces').check(verb).allowed())
      reason: Forbidden
      message: only those who may edit every namespace can change hostlane.io/allow-lane or a hostlane.io/max-*-bandwidth
---
# Kubernetes fills a Secret of another type with any account's token, which the controller could then read.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hostlane-authority
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: authority
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [secrets], resourceNames: [hostlane-ca]}
  validations:
    - expression: >-
        request.userInfo.username != 'system:serviceaccount:kube-system:hostlane-controller'
        || object.type == 'Opaque'
      message: the Secret hostlane-ca must be of type Opaque
---
# The uninstall hook could neither run nor say why without its image, so it is refused before it exists.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hostlane-image
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: image
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE], resources: [daemonsets], resourceNames: [hostlane-uninstall]}
  validations:
    - expression: >-
        params.spec.containers[0].image != object.spec.template.spec.containers[0].image
        || !params.status.?containerStatuses.orValue([]).exists(it, it.state.?waiting.reason.orValue('').contains('Image'))
      messageExpression: >-
        'nothing was changed, and all of hostlane is still installed: ' + params.spec.nodeName
        + ' cannot get the image ' + params.spec.containers[0].image + ', which cleans the nodes. '
        + 'Go back to an image that works with "helm rollback", and uninstall again. Or uninstall with --no-hooks, '
        + 'which leaves every node its links, rules and files, and remove those by applying deploy/uninstall.yaml'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hostlane-limits
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: limits
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: hostlane-limits
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hostlane-ceilings
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: ceilings
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: hostlane-ceilings
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hostlane-authority
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: authority
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: hostlane-authority
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hostlane-image
  labels:
    app.kubernetes.io/name: hostlane
    app.kubernetes.io/component: image
    app.kubernetes.io/instance: hostlane
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: hostlane-image
  validationActions: [Deny]
  paramRef:
    namespace: kube-system
    selector:
      matchLabels:
        app.kubernetes.io/name: hostlane
        app.kubernetes.io/component: router
    parameterNotFoundAction: Allow
