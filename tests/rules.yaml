# For `promtool test rules`, which scripts/lint runs.
rule_files: [../deploy/helm/hostlane/rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'container_network_transmit_bytes_total{namespace="a", pod="lane", interface="eth0"}', values: 0+60x10}
      - {series: 'container_network_transmit_bytes_total{namespace="a", pod="plain", interface="eth0"}', values: 0+120x10}
      - {series: 'container_network_transmit_bytes_total{id="/", interface="eth0"}', values: 0+9999x10}
      - {series: 'container_network_receive_bytes_total{namespace="a", pod="lane", interface="eth0"}', values: 0+180x10}
      - {series: 'hostlane_pod_lane_bytes_total{namespace="a", pod="lane", direction="egress"}', values: 0+6000x10}
      - {series: 'hostlane_pod_lane_bytes_total{namespace="a", pod="lane", direction="ingress"}', values: 0+600x10}
    promql_expr_test:
      - expr: round({__name__="namespace_pod:network_transmit_bytes:rate5m"})
        eval_time: 10m
        exp_samples:
          - {labels: '{namespace="a", pod="lane"}', value: 101}
          - {labels: '{namespace="a", pod="plain"}', value: 2}
      - expr: round({__name__="namespace_pod:network_receive_bytes:rate5m"})
        eval_time: 10m
        exp_samples:
          - {labels: '{namespace="a", pod="lane"}', value: 13}
