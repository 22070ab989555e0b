apiVersion: v1
kind: Service
metadata:
  {{- include "hostlane.metadata" (list . "controller") | nindent 2 }}
spec:
  selector:
    {{- include "hostlane.selector" "controller" | nindent 4 }}
  ports:
    # Fixed, because a router reads it only when it starts. controller.port is the target.
    - {name: grpc, port: 9640, targetPort: grpc}
    - {name: api, port: 443, targetPort: api}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "hostlane.metadata" (list . "controller") | nindent 2 }}
spec:
  replicas: {{ .Values.controller.replicas }}
  minReadySeconds: {{ int .Values.controller.minReadySeconds }}
  selector:
    matchLabels:
      {{- include "hostlane.selector" "controller" | nindent 6 }}
  # A replica holds its node's ports, so a small cluster has no room for an extra one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      {{- include "hostlane.podMetadata" (list . "controller") | nindent 6 }}
    spec:
      {{- include "hostlane.pod" (list . "controller" .Values.controller) | nindent 6 }}
      # The pod network needs the controller first.
      hostNetwork: true
      terminationGracePeriodSeconds: 10
      affinity:
        {{- $affinity := .Values.controller.affinity | default dict | deepCopy }}
        {{- $apart := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (include "hostlane.selector" "controller" | fromYaml)) }}
        {{- $terms := dig "podAntiAffinity" "requiredDuringSchedulingIgnoredDuringExecution" list $affinity }}
        {{- mergeOverwrite $affinity (dict "podAntiAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (append $terms $apart))) | toYaml | nindent 8 }}
      containers:
        - name: controller
          command: [hostlane-controller]
          args:
            - run
            {{- if include "hostlane.addon" . }}
            - --addon
            {{- range $group, $kinds := (.Values.addon).policyKinds }}
            {{- range $kinds }}
            - --policy-kinds={{ . }}.{{ $group }}
            {{- end }}
            {{- end }}
            {{- end }}
            - --port={{ .Values.controller.port }}
            - --api-port={{ include "hostlane.apiPort" . }}
            - --http-address=[::]:{{ .Values.controller.httpPort }}
            - --default-mode={{ .Values.defaultMode }}
            - --router-service-account=hostlane-router
            - --native-runtime-classes={{ join "," .Values.lane.runtimeClasses }}
            {{- range $key, $value := .Values.lane.nodeSelector }}
            - {{ printf "--lane-node-label=%s=%s" $key $value | quote }}
            {{- end }}
            {{- with (.Values.authority).secret }}
            - --authority-secret={{ . }}
            {{- end }}
            - --authority-step-seconds={{ int ((.Values.authority).stepSeconds | default 300) }}
            {{- with .Values.priorityNamespaces }}
            - --priority-namespaces={{ join "," . }}
            {{- end }}
          {{- include "hostlane.container" . | nindent 10 }}
          ports:
            - {name: grpc, containerPort: {{ .Values.controller.port }}}
            - {name: api, containerPort: {{ include "hostlane.apiPort" . }}}
            - {name: http, containerPort: {{ .Values.controller.httpPort }}}
          {{- include "hostlane.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.controller.resources | nindent 12 }}
          {{- include "hostlane.unprivileged" . | nindent 10 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "hostlane.metadata" (list . "controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "hostlane.selector" "controller" | nindent 6 }}
