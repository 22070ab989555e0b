{{- define "hostlane.uninstallMetadata" -}}
{{ include "hostlane.metadata" (list . "uninstall") }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
# Turns each router into a cleaner of its node, and waits until all have finished.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hostlane.uninstallMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "hostlane.uninstallMetadata" . | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [hostlane-router]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "hostlane.uninstallMetadata" . | nindent 2 }}
{{ include "hostlane.binding" (list . "uninstall" "Role") }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hostlane.uninstallMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 2
  template:
    metadata:
      labels:
        {{- include "hostlane.labels" (list . "uninstall") | nindent 8 }}
    spec:
      {{- include "hostlane.pod" (list . "uninstall" .Values.controller) | nindent 6 }}
      hostNetwork: true
      restartPolicy: Never
      containers:
        - name: uninstall
          command: [hostlane-controller, uninstall]
          {{- include "hostlane.container" . | nindent 10 }}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          {{- include "hostlane.unprivileged" . | nindent 10 }}
