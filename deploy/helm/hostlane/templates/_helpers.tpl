{{/* A cluster has one network plugin, so names are fixed instead of following the release. */}}

{{- define "hostlane.selector" -}}
app.kubernetes.io/name: hostlane
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "hostlane.labels" -}}
{{- $root := index . 0 -}}
{{ include "hostlane.selector" (index . 1) }}
app.kubernetes.io/instance: {{ $root.Release.Name }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{/* The metadata of a cluster-wide object. Takes (list $ COMPONENT). */}}
{{- define "hostlane.clusterMetadata" -}}
name: hostlane-{{ index . 1 }}
labels:
  {{- include "hostlane.labels" . | nindent 2 }}
{{- end }}

{{/* The metadata of an object in the release's namespace. Takes (list $ COMPONENT). */}}
{{- define "hostlane.metadata" -}}
namespace: {{ (index . 0).Release.Namespace }}
{{ include "hostlane.clusterMetadata" . }}
{{- end }}

{{/* Binds a component's role to its account. Takes (list $ COMPONENT ROLE-KIND). */}}
{{- define "hostlane.binding" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ index . 2 }}
  name: hostlane-{{ index . 1 }}
subjects:
  - kind: ServiceAccount
    name: hostlane-{{ index . 1 }}
    namespace: {{ (index . 0).Release.Namespace }}
{{- end }}

{{/* What all pods share. Takes (list $ COMPONENT ITS-VALUES), with no component for no account. */}}
{{- define "hostlane.pod" -}}
{{- $values := index . 2 -}}
{{- with index . 1 }}
serviceAccountName: hostlane-{{ . }}
{{- end }}
{{- with (index . 0).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with $values.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The metadata of a component's pods. Takes (list $ COMPONENT). */}}
{{- define "hostlane.podMetadata" -}}
{{- $values := index (index . 0).Values (index . 1) -}}
labels:
  {{- merge (include "hostlane.labels" . | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "hostlane.image" -}}
{{- $parts := splitList "@" .Values.image.repository }}
{{- $tag := splitList "@" (.Values.image.tag | default .Chart.AppVersion) }}
{{- $digests := concat (rest $parts) (rest $tag) (list .Values.image.digest) | compact | uniq }}
{{- if gt (len $digests) 1 }}
{{- fail "image.repository, image.tag and image.digest name different digests" }}
{{- end }}
{{- first $parts }}{{ with first $tag }}:{{ . }}{{ end }}{{ range $digests }}@{{ . }}{{ end }}
{{- end }}

{{/* What all containers share. It ends in `env`, which the caller may extend. */}}
{{- define "hostlane.container" -}}
image: {{ include "hostlane.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  - name: HOSTLANE_LOG
    value: {{ .Values.logLevel }}
  - name: POD_NAMESPACE
    valueFrom:
      fieldRef: {fieldPath: metadata.namespace}
{{- end }}

{{- define "hostlane.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Over loopback, which no pod can reach and so none can crowd. */}}
{{- define "hostlane.probes" -}}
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
{{- end }}

{{/* The name of the Secret that unlocks the per-pod metrics, if there is one. */}}
{{- define "hostlane.tokenSecret" -}}
{{- (.Values.metrics).tokenSecret | default (ternary "hostlane-metrics" "" .Values.serviceMonitor.enabled) -}}
{{- end }}

{{/* Values that are reused from 0.1.0 lack it. */}}
{{- define "hostlane.wireguardPort" -}}
{{ int (.Values.encryption.port | default 9645) }}
{{- end }}

{{/* The same. */}}
{{- define "hostlane.apiPort" -}}
{{- .Values.controller.apiPort | default 9644 }}
{{- end }}

{{/* The router's --mode. A render that can look nothing up sees no installed release. */}}
{{- define "hostlane.mode" -}}
{{- $installed := "unset" }}
{{- $running := false }}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace "hostlane-router" }}
{{- $installed = regexFind "--mode=[a-z]+" (join " " (first .spec.template.spec.containers).args) | trimPrefix "--mode=" | default "standalone" }}
{{- $running = gt (int .status.numberReady) 0 }}
{{- end }}
{{- $mode := .Values.mode | default $installed }}
{{- if and $running (ne (eq $mode "addon") (eq $installed "addon")) }}
{{- fail (printf "mode cannot become %s while hostlane runs: uninstall it first" $mode) }}
{{- end }}
{{- $mode }}
{{- end }}

{{/* Empty unless in add-on mode. */}}
{{- define "hostlane.addon" -}}
{{- if eq (include "hostlane.mode" .) "addon" }}true{{ end }}
{{- end }}

{{/* The rules between values, which the schema cannot state. */}}
{{- define "hostlane.validate" -}}
{{- $first := .Values.lane.ports | splitList "-" | first | int }}
{{- $last := .Values.lane.ports | splitList "-" | last | int }}
{{- if or (lt $first 1024) (ge $first $last) (gt $last 65535) }}
{{- fail (printf "lane.ports must be FIRST-LAST with 1024 <= FIRST < LAST <= 65535, not %s" .Values.lane.ports) }}
{{- end }}
{{- if include "hostlane.addon" . }}
{{- $changed := dict "overlay.port" (ne (int .Values.overlay.port) 4789) "overlay.masquerade" (not .Values.overlay.masquerade) "policy.denyAction" (ne .Values.policy.denyAction "drop") "priorityNamespaces" .Values.priorityNamespaces "encryption.enabled" (.Values.encryption).enabled "rdma.namespaces" (.Values.rdma).namespaces }}
{{- range $name, $isChanged := $changed }}
{{- if $isChanged }}
{{- fail (printf "%s needs hostlane's own overlay, and has no effect with mode=addon" $name) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and (.Values.encryption).enabled (eq (include "hostlane.wireguardPort" . | int) (int .Values.overlay.port)) }}
{{- fail (printf "encryption.port and overlay.port are both %d" (int .Values.overlay.port)) }}
{{- end }}
{{- $taken := dict }}
{{- $ports := dict "controller.apiPort" (include "hostlane.apiPort" . | int) }}
{{- range $component := list "controller" "router" }}
{{- range $key := list "port" "httpPort" }}
{{- $_ := set $ports (printf "%s.%s" $component $key) (index $.Values $component $key | int) }}
{{- end }}
{{- end }}
{{- range $name, $port := $ports }}
{{- if and (ge $port $first) (le $port $last) }}
{{- fail (printf "%s (%d) is inside lane.ports (%s)" $name $port $.Values.lane.ports) }}
{{- end }}
{{- with get $taken (toString $port) }}
{{- fail (printf "%s and %s are both %d, and share the node's network" . $name $port) }}
{{- end }}
{{- $_ := set $taken (toString $port) $name }}
{{- end }}
{{- end }}
