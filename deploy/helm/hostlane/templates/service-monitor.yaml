{{- if .Values.serviceMonitor.enabled }}
{{- if not (.Values.metrics).tokenSecret }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "hostlane.metadata" (list . "metrics") | nindent 2 }}
data:
  {{- $present := lookup "v1" "Secret" .Release.Namespace "hostlane-metrics" }}
  token: {{ ($present.data).token | default (randAlphaNum 32 | b64enc) }}
---
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "hostlane.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  # The metrics of a pod that is not ready say why.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: hostlane
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "hostlane.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "hostlane.selector" "metrics" | nindent 6 }}
  endpoints:
    - port: http
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "hostlane.tokenSecret" . | quote }}, key: token}
      # A series about a pod keeps that pod's name and namespace, not the router's.
      honorLabels: true
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
