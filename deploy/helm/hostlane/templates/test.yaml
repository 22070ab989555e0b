{{- define "hostlane.testMetadata" -}}
{{ include "hostlane.metadata" (list . "test") }}
annotations:
  helm.sh/hook: test
  helm.sh/hook-output-log-policy: hook-failed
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
    resourceNames: [hostlane-router, hostlane-controller, hostlane-test]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "hostlane.testMetadata" . | nindent 2 }}
{{ include "hostlane.binding" (list . "test" "Role") }}
{{- $selector := merge (deepCopy (.Values.lane.nodeSelector | default dict)) (.Values.router.nodeSelector | default dict) }}
{{- $placement := dict "nodeSelector" $selector "tolerations" .Values.controller.tolerations }}
{{- range $name, $spec := dict "hostlane-test" dict "hostlane-test-pods" (dict "clusterIP" "None") }}
---
apiVersion: v1
kind: Service
metadata:
  {{- merge (dict "name" $name) (include "hostlane.testMetadata" $ | fromYaml) | toYaml | nindent 2 }}
spec:
  {{- with $spec.clusterIP }}
  clusterIP: {{ . }}
  {{- end }}
  selector:
    {{- include "hostlane.selector" "echo" | nindent 4 }}
  ports:
    - {name: echo, port: 8080}
{{- end }}
---
# On two nodes if there are two, so that each client crosses to another.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hostlane.testMetadata" . | nindent 2 }}
spec:
  replicas: 2
  selector:
    matchLabels:
      {{- include "hostlane.selector" "echo" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "hostlane.labels" (list . "echo") | nindent 8 }}
    spec:
      {{- include "hostlane.pod" (list . "test" $placement) | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              {{- include "hostlane.selector" "echo" | nindent 14 }}
      containers:
        - name: echo
          command: [hostlane-controller, echo]
          {{- include "hostlane.container" . | nindent 10 }}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          {{- include "hostlane.unprivileged" . | nindent 10 }}
{{- range $path := list "overlay" .Values.defaultMode | uniq }}
---
apiVersion: v1
kind: Pod
metadata:
  {{- $own := dict "name" (print "hostlane-test-" $path) "annotations" (dict "helm.sh/hook-weight" "1" "hostlane.io/mode" $path) }}
  {{- merge $own (include "hostlane.testMetadata" $ | fromYaml) | toYaml | nindent 2 }}
spec:
  {{- include "hostlane.pod" (list $ "test" $placement) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      command: [hostlane-controller, selftest, --path={{ $path }}]
      {{- include "hostlane.container" $ | nindent 6 }}
      resources:
        requests: {cpu: 10m, memory: 16Mi}
      {{- include "hostlane.unprivileged" $ | nindent 6 }}
{{- end }}
