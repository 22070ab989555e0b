# docs/configuration.md explains each value.

image:
  # No image is published yet: build one with `make image` and name it here.
  repository: hostlane
  # Empty means the chart's appVersion.
  tag: ""
  # As in sha256:..., to pin the image.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# `addon` to run on top of the cluster's network plugin, or `standalone` to be it. Empty keeps the mode of an installed
# release. For a new one it means standalone, except that no router starts on a node that has another plugin.
mode: ""

addon:
  # Whether to take the lane between nodes where hostlane merely suspects that the base plugin encrypts.
  assumeUnencrypted: false
  # The base's kinds of policy, by API group. After a change to one, connections are checked again at once.
  policyKinds:
    policy.networking.k8s.io: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    crd.projectcalico.org: [globalnetworkpolicies, globalnetworksets, networkpolicies, networksets, tiers]
    cilium.io: [ciliumcidrgroups, ciliumclusterwidenetworkpolicies, ciliumnetworkpolicies]
    networking.k8s.aws: [clusterpolicyendpoints, policyendpoints]

# `lane` or `overlay`, for pods with no hostlane.io/mode annotation on themselves or their namespace.
defaultMode: lane

# error, warn, info, debug or trace.
logLevel: info

overlay:
  # The UDP port of the VXLAN tunnel.
  port: 4789
  # The pods' MTU. 0 takes that of the link to the other nodes, less the tunnel's headers.
  mtu: 0
  # Whether traffic that leaves the cluster takes the node's address.
  masquerade: true
  # Whether established flows skip the node's network stack.
  shortcut: true

encryption:
  # Whether pods' traffic between nodes goes through the kernel's WireGuard.
  enabled: false
  # Its UDP port.
  port: 9645
  # Change this number to have every node make a new key.
  keyGeneration: 1

rdma:
  # The namespaces whose pods may ask for a Soft-RoCE device, with the annotation hostlane.io/rdma.
  namespaces: []
  # The most verbs objects, such as queue pairs and memory regions, that one container may hold.
  maxObjects: 4096
  # The most memory that one of its processes may register.
  maxMemoryMiB: 1024

lane:
  # The TCP ports that lane connections arrive on. Keep them clear of ephemeral ports and NodePorts.
  ports: 61000-64999
  # The most host sockets that one pod may hold. Further connections take the overlay.
  maxPodSockets: 16384
  # The most that the lane connections which one pod has dialed may buffer. Further ones take the overlay.
  maxPodBufferMiB: 256
  # How often each lane connection sends a packet. Keep it under the idle timeout of any firewall between the nodes.
  keepaliveSeconds: 120
  # RuntimeClasses whose pods share the node's kernel. Pods of any other stay on the overlay.
  runtimeClasses: [runc, crun, nvidia]
  # Labels that a node must have for its pods to take the lane.
  nodeSelector: {}

policy:
  # What a denied connection meets: `drop` (it times out) or `reject` (it fails at once).
  denyAction: drop

flows:
  # Whether routers record flows, for `kubectl hostlane flows` and `top`.
  enabled: true
  # Whether they also print each record as a line of JSON, for a log collector.
  log: false

# Namespaces whose pods may raise the priority (DSCP) of their traffic.
priorityNamespaces: []

authority:
  # A TLS Secret in the release's namespace, to sign the routers' certificates. Empty means one that hostlane makes.
  secret: ""
  # How long each step of a rotation lasts. Keep it above the time that kubelets take to update a ConfigMap.
  stepSeconds: 300

# Where the nodes keep things.
paths:
  cniBin: /opt/cni/bin
  cniConf: /etc/cni/net.d
  nriSocket: /var/run/nri/nri.sock

router:
  # Routers call each other here.
  port: 9641
  # Health checks and metrics.
  httpPort: 9642
  # How many nodes an upgrade takes at a time: a number or a percentage.
  maxUnavailable: 10%
  # RollingUpdate, or OnDelete to replace routers by hand.
  updateStrategy: RollingUpdate
  minReadySeconds: 0
  # Whether a rollout waits at a node where something that worked no longer does.
  haltOnLoss: true
  resources:
    requests: {cpu: 100m, memory: 64Mi}
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}
  podAnnotations: {}
  podLabels: {}

controller:
  # Each needs a node of its own.
  replicas: 2
  # Routers connect here.
  port: 9640
  # Health checks and metrics.
  httpPort: 9643
  # The API server passes the CLI's questions to this port.
  apiPort: 9644
  minReadySeconds: 0
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  # No node is ready until the controller runs.
  tolerations:
    - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
    - {key: node.kubernetes.io/network-unavailable, operator: Exists, effect: NoSchedule}
    - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    - {key: CriticalAddonsOnly, operator: Exists}
  affinity: {}
  podAnnotations: {}
  podLabels: {}

metrics:
  # A Secret in the release's namespace. Scrapers that send its `token` also get the series that name pods.
  # If this is empty, a ServiceMonitor gets a Secret of its own.
  tokenSecret: ""

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  # Labels that your Prometheus selects ServiceMonitors by.
  labels: {}

# Alerts, and recording rules that add the lane's bytes to the kubelet's. Needs the Prometheus Operator.
prometheusRule:
  enabled: false
  # Labels that your Prometheus selects PrometheusRules by.
  labels: {}
