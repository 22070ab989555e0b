{{- define "hostlane.testMetadata" -}}
{{ include "hostlane.metadata" (list . "test") }}
annotations:
  helm.sh/hook: test
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hostlane.testMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "hostlane.testMetadata" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets, deployments]
    resourceNames: [hostlane-router, hostlane-controller]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "hostlane.testMetadata" . | nindent 2 }}
{{ include "hostlane.binding" (list . "test" "Role") }}
---
# An ordinary pod: that it starts proves the CNI plugin, and that it reaches the API proves Services.
apiVersion: v1
kind: Pod
metadata:
  {{- include "hostlane.testMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  {{- include "hostlane.pod" (list . "test" .Values.controller) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      command: [hostlane-controller, selftest]
      {{- include "hostlane.container" . | nindent 6 }}
      resources:
        requests: {cpu: 10m, memory: 16Mi}
      {{- include "hostlane.unprivileged" . | nindent 6 }}
