{{- /* What people may ask through `kubectl hostlane`: each role's verb, and its resources of hostlane.io. */}}
{{- $roles := dict "view" (list "get" "flows") "capture" (list "create" "captures") "drain" (list "create" "drains") "operator" (list "get" "flows" "routers") }}
{{- range $name, $role := $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hostlane.clusterMetadata" (list $ $name) | nindent 2 }}
    {{- if eq $name "view" }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - apiGroups: [hostlane.io]
    resources: {{ rest $role | toJson }}
    verbs: [{{ first $role }}]
  {{- if eq $name "operator" }}
  # To find the routers, and the nodes that should have one.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list]
  {{- end }}
{{- end }}
