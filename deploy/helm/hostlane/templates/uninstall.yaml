{{- /*
Only a real install or upgrade can look anything up, so `helm template` leaves all of this out.
`--api-versions hostlane.io/uninstall` asks for it by name, as plain objects.
*/}}
{{- $plain := .Capabilities.APIVersions.Has "hostlane.io/uninstall" }}

{{- /* Takes (list $ HOOK-WEIGHT). */}}
{{- define "hostlane.uninstallMetadata" -}}
{{ include "hostlane.metadata" (list (index . 0) "uninstall") }}
{{- if not ((index . 0).Capabilities.APIVersions.Has "hostlane.io/uninstall") }}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ index . 1 | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}
{{- end }}

{{- if or $plain (lookup "v1" "Namespace" "" "kube-system") }}
# A cleaner on each node. It only rehearses, until the Job has seen every one succeed.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hostlane.uninstallMetadata" (list . 0) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "hostlane.selector" "cleaner" | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  template:
    metadata:
      labels:
        {{- include "hostlane.labels" (list . "cleaner") | nindent 8 }}
    spec:
      {{- include "hostlane.pod" (list . "" .Values.router) | nindent 6 }}
      {{- with .Values.router.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      initContainers:
        - name: clean
          command: [hostlane-router, uninstall]
          args: [--dry-run]
          {{- include "hostlane.container" . | nindent 10 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          {{- if not (include "hostlane.addon" .) }}
          volumeMounts:
            - {name: cni-bin, mountPath: /host/cni/bin}
            - {name: cni-conf, mountPath: /host/cni/net.d}
          {{- end }}
      containers:
        - name: done
          command: [hostlane-router, idle]
          {{- include "hostlane.container" . | nindent 10 }}
          {{- include "hostlane.unprivileged" . | nindent 10 }}
      {{- if not (include "hostlane.addon" .) }}
      volumes:
        {{- range $name, $path := dict "cni-bin" .Values.paths.cniBin "cni-conf" .Values.paths.cniConf }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
      {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hostlane.uninstallMetadata" (list . 1) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "hostlane.uninstallMetadata" (list . 1) | nindent 2 }}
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
  {{- include "hostlane.uninstallMetadata" (list . 1) | nindent 2 }}
{{ include "hostlane.binding" (list . "uninstall" "Role") }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "hostlane.uninstallMetadata" (list . 2) | nindent 2 }}
spec:
  backoffLimit: 0
  # Within Helm's default timeout, so that a Job which cannot start is never left to start later.
  activeDeadlineSeconds: 270
  ttlSecondsAfterFinished: 600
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
{{- end }}
