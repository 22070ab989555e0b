apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "hostlane.metadata" (list . "controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "hostlane.clusterMetadata" (list . "controller") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  {{- if include "hostlane.addon" . }}
  {{- range $group, $kinds := (.Values.addon).policyKinds }}
  {{- with $kinds }}
  - apiGroups: [{{ quote $group }}]
    resources: {{ toJson . }}
    verbs: [list, watch]
  {{- end }}
  {{- end }}
  {{- else }}
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies]
    verbs: [list, watch]
  - apiGroups: [policy.networking.k8s.io]
    resources: [clusternetworkpolicies/status]
    verbs: [patch]
  # To keep the scheduler from a node whose router has gone.
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  {{- end }}
  # To register the API that the CLI asks. The role owns it, so that it goes when the role does.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    resourceNames: [v1.hostlane.io]
    verbs: [get, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [hostlane-view]
    verbs: [get]
  # To know the API server when it calls.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]
  # To learn which node a router speaks for.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "hostlane.clusterMetadata" (list . "controller") | nindent 2 }}
{{ include "hostlane.binding" (list . "controller" "ClusterRole") }}
---
# The controller keeps its certificate authority in a Secret, and the public half in a ConfigMap.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "hostlane.metadata" (list . "controller") | nindent 2 }}
rules:
  # It creates by server-side apply, the one way in which RBAC can limit that by name.
  - apiGroups: [""]
    resources: [configmaps, secrets]
    resourceNames: [hostlane-ca]
    verbs: [get, create, patch]
  # The Secret is immutable, so a damaged one must be replaced.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hostlane-ca]
    verbs: [delete]
  {{- with (.Values.authority).secret }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ quote . }}]
    verbs: [get]
  {{- end }}
  # To tell an uninstall from a fault.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [hostlane-router]
    verbs: [get]
  # The account owns both, so that they go when it does.
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [hostlane-controller]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "hostlane.metadata" (list . "controller") | nindent 2 }}
{{ include "hostlane.binding" (list . "controller" "Role") }}
