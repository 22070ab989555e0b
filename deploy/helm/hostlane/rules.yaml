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
