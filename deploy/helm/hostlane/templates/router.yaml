{{- include "hostlane.validate" . -}}
{{- $addon := include "hostlane.addon" . -}}
# The router has no role: its token only proves to the controller which node it runs on.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hostlane.metadata" (list . "router") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "hostlane.metadata" (list . "router") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "hostlane.selector" "router" | nindent 6 }}
  minReadySeconds: {{ int .Values.router.minReadySeconds }}
  updateStrategy:
    {{- /* The default is left out, or it would conflict with a type that was set by hand. */}}
    {{- if eq (.Values.router.updateStrategy | default "") "OnDelete" }}
    type: OnDelete
    {{- end }}
    rollingUpdate:
      maxUnavailable: {{ .Values.router.maxUnavailable }}
  template:
    metadata:
      {{- include "hostlane.podMetadata" (list . "router") | nindent 6 }}
    spec:
      {{- include "hostlane.pod" (list . "router" .Values.router) | nindent 6 }}
      {{- with .Values.router.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      hostNetwork: true
      hostPID: true
      automountServiceAccountToken: false
      # The controller's address comes from the environment, since DNS needs the pod network.
      enableServiceLinks: true
      terminationGracePeriodSeconds: 10
      containers:
        - name: router
          command: [hostlane-router]
          args:
            - run
            - --mode={{ include "hostlane.mode" . }}
            {{- if $addon }}
            - --assume-unencrypted={{ (.Values.addon).assumeUnencrypted | default false }}
            {{- /* It only reads these, and a mount would create them. */}}
            - {{ printf "--cni-bin-dir=/proc/1/root%s" .Values.paths.cniBin | quote }}
            - {{ printf "--cni-conf-dir=/proc/1/root%s" .Values.paths.cniConf | quote }}
            {{- end }}
            - --peer-port={{ .Values.router.port }}
            - --replica-port={{ .Values.controller.port }}
            - --http-address=[::]:{{ .Values.router.httpPort }}
            {{- if include "hostlane.tokenSecret" . }}
            - --metrics-token-file=/etc/hostlane/metrics/token
            {{- end }}
            - --vxlan-port={{ .Values.overlay.port }}
            {{- with .Values.overlay.mtu }}
            - --mtu={{ . }}
            {{- end }}
            - --masquerade={{ .Values.overlay.masquerade }}
            - --shortcut={{ dig "shortcut" true .Values.overlay }}
            {{- if (.Values.encryption).enabled }}
            - --encryption=true
            - --wireguard-port={{ include "hostlane.wireguardPort" . }}
            - --key-generation={{ int64 (.Values.encryption.keyGeneration | default 1) }}
            {{- end }}
            {{- with (.Values.rdma).namespaces }}
            - {{ printf "--rdma-namespaces=%s" (join "," .) | quote }}
            - --rdma-max-objects={{ int ($.Values.rdma.maxObjects | default 4096) }}
            - --rdma-max-memory-mib={{ int ($.Values.rdma.maxMemoryMiB | default 1024) }}
            {{- end }}
            - --flows={{ dig "enabled" true (.Values.flows | default dict) }}
            - --flow-log={{ (.Values.flows).log | default false }}
            - --lane-ports={{ .Values.lane.ports }}
            - --max-pod-sockets={{ int .Values.lane.maxPodSockets }}
            - --max-pod-buffer-mib={{ int (.Values.lane.maxPodBufferMiB | default 256) }}
            - --keepalive-seconds={{ int (.Values.lane.keepaliveSeconds | default 120) }}
            - --halt-on-loss={{ dig "haltOnLoss" true .Values.router }}
            - --deny-action={{ .Values.policy.denyAction }}
            - {{ printf "--nri-socket=/host/nri/%s" (base .Values.paths.nriSocket) | quote }}
          {{- include "hostlane.container" . | nindent 10 }}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: REVISION
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['controller-revision-hash']"}
          ports:
            - {name: peer, containerPort: {{ .Values.router.port }}}
            - {name: http, containerPort: {{ .Values.router.httpPort }}}
          {{- include "hostlane.probes" . | nindent 10 }}
          resources:
            {{- toYaml .Values.router.resources | nindent 12 }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: state, mountPath: /var/lib/hostlane}
            - {name: run, mountPath: /run/hostlane}
            {{- if not $addon }}
            - {name: cni-bin, mountPath: /host/cni/bin}
            - {name: cni-conf, mountPath: /host/cni/net.d}
            {{- end }}
            - {name: nri, mountPath: /host/nri}
            - {name: ca, mountPath: /etc/hostlane/ca, readOnly: true}
            - {name: token, mountPath: /etc/hostlane/token, readOnly: true}
            {{- if include "hostlane.tokenSecret" . }}
            - {name: metrics, mountPath: /etc/hostlane/metrics, readOnly: true}
            {{- end }}
      volumes:
        {{- $paths := .Values.paths }}
        {{- range $name, $path := dict "state" "/var/lib/hostlane" "run" "/run/hostlane" "cni-bin" $paths.cniBin "cni-conf" $paths.cniConf "nri" (dir $paths.nriSocket) }}
        {{- if not (and $addon (hasPrefix "cni-" $name)) }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- end }}
        # The controller creates this when it first starts.
        - name: ca
          configMap: {name: hostlane-ca}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: hostlane, expirationSeconds: 3600}
        {{- with include "hostlane.tokenSecret" . }}
        # A node must not lose its router over a missing token.
        - name: metrics
          secret: {secretName: {{ quote . }}, optional: true}
        {{- end }}
