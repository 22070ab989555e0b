groups:
  # The kubelet reads a pod's interfaces, which the lane does not cross.
  - name: hostlane-traffic
    rules:
      - record: namespace_pod:network_transmit_bytes:rate5m
        expr: >-
          sum by (namespace, pod) (
            rate(container_network_transmit_bytes_total{pod!=""}[5m])
            or rate(hostlane_pod_lane_bytes_total{direction="egress"}[5m])
          )
      - record: namespace_pod:network_receive_bytes:rate5m
        expr: >-
          sum by (namespace, pod) (
            rate(container_network_receive_bytes_total{pod!=""}[5m])
            or rate(hostlane_pod_lane_bytes_total{direction="ingress"}[5m])
          )
  # Each has a runbook under its name in docs/alerts.md. They need a label `node` on each target.
  - name: hostlane-alerts
    rules:
      - alert: HostlaneTunnelDown
        expr: hostlane_probe_success{probe="tunnel"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} gets no answer from {{ $labels.peer }} through the tunnel."
      - alert: HostlaneTunnelDropsLargePackets
        expr: hostlane_probe_success{probe="mtu"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Only small packets pass between {{ $labels.node }} and {{ $labels.peer }}."
      - alert: HostlaneForwardingBlocked
        expr: hostlane_forwarding_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "iptables-legacy drops pods' packets on {{ $labels.node }}."
      - alert: HostlaneEncryptionIncomplete
        expr: sum by (node) (hostlane_encryption_peers{state!="encrypted"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} encrypts, but sends in clear to some nodes, or has no key for them."
      - alert: HostlaneRouterDown
        expr: max by (node) (hostlane_controller_node_without_router) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has no router, so it starts no pod and its policy is going stale."
      - alert: HostlaneOverlayNotReady
        expr: hostlane_overlay_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} cannot start pods."
      - alert: HostlanePodsWithoutNetwork
        expr: hostlane_pods_without_network > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Running pods on {{ $labels.node }} have lost their network."
      - alert: HostlaneControllerAway
        expr: hostlane_controller_connected == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} has no controller, so it starts no pod and its policy is going stale."
      - alert: HostlaneControllerDown
        expr: absent(hostlane_controller_synced == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of the controller is current, or none is scraped."
      - alert: HostlaneRolloutHalted
        expr: hostlane_rollout_halted == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A rollout waits at {{ $labels.node }}, which has lost something that worked."
      - alert: HostlaneLaneNotReady
        expr: hostlane_lane_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "New connections or new pods on {{ $labels.node }} do not get the lane."
      - alert: HostlaneLaneBlocked
        expr: hostlane_probe_success{probe="lane"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The lane from {{ $labels.node }} to {{ $labels.peer }} fails its probe."
      - alert: HostlaneLimitsNotEnforced
        expr: hostlane_limits_enforced == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Bandwidth limits do not hold on {{ $labels.node }}."
      - alert: HostlaneObjectsRefused
        expr: max(hostlane_controller_refused_objects) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Some objects are too large or unreadable, and are not in force as written."
      - alert: HostlaneAddressesRunningOut
        expr: hostlane_free_addresses < 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has addresses for only {{ $value }} more pods."
      - alert: HostlanePodsFailToStart
        expr: increase(hostlane_cni_calls_total{command="add", outcome="failed"}[5m]) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The CNI plugin keeps failing on {{ $labels.node }}."
      - alert: HostlaneKeeperRestarting
        expr: increase(hostlane_keeper_restarts_total[30m]) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The keeper on {{ $labels.node }} keeps dying or stalling."
      - alert: HostlaneCertificateExpiring
        expr: >-
          hostlane_certificate_expiry_seconds{certificate="node"} < 6 * 3600
          or hostlane_certificate_expiry_seconds{certificate="authority"} < 14 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }}'s certificate that {{ $labels.node }} holds is about to expire."
