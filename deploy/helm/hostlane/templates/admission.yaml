{{/* Binds the policy of this component. Takes (list $ COMPONENT). */}}
{{- define "hostlane.admissionBinding" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "hostlane.clusterMetadata" . | nindent 2 }}
spec:
  policyName: hostlane-{{ index . 1 }}
  validationActions: [Deny]
{{- end -}}

{{/* Each limit's test of its trimmed `value`, and what it expects. The controller reads all that pass. */}}
{{- $quantity := `value.matches(r'^\+?[0-9.]{1,20}([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$') && isQuantity(value) && quantity(value).compareTo(quantity('1k')) >= 0 && quantity(value).compareTo(quantity('1P')) <= 0` }}
{{- $bandwidth := list $quantity "bits per second as a quantity from 1k to 1P, such as 100M" }}
{{- $limits := dict
  "kubernetes.io/egress-bandwidth" $bandwidth
  "kubernetes.io/ingress-bandwidth" $bandwidth
  "hostlane.io/max-egress-bandwidth" $bandwidth
  "hostlane.io/max-ingress-bandwidth" $bandwidth
  "hostlane.io/connection-bandwidth" $bandwidth
  "hostlane.io/max-connections" (list `value.matches(r'^\+?0*([0-9]{1,6}|1000000)$')` "a whole number from 0 to 1000000")
  "hostlane.io/dscp" (list `value.upperAscii().matches(r'^(EF|LE|CS[0-7]|AF[1-4][1-3]|\+?0*([1-5]?[0-9]|6[0-3]))$')` "a number from 0 to 63, or a class such as EF, AF21, CS1 or LE") }}
# A mistyped limit would be no limit, so the API server refuses it. A value that does not change is not judged.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hostlane.clusterMetadata" (list . "limits") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings, namespaces, namespaces/status, namespaces/finalize]
  variables:
    - name: new
      expression: object.metadata.?annotations.orValue({})
    - name: old
      expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    {{- range $key, $limit := $limits }}
    - expression: >-
        !('{{ $key }}' in variables.new)
        || variables.new[?'{{ $key }}'] == variables.old[?'{{ $key }}']
        || [variables.new['{{ $key }}'].trim()].all(value, {{ first $limit }})
      message: {{ printf "%s must be %s" $key (last $limit) | quote }}
    {{- end }}
---
{{ include "hostlane.admissionBinding" (list . "limits") }}
---
# Some platforms let a team edit its own Namespace. A ceiling is for those who may edit them all.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hostlane.clusterMetadata" (list . "ceilings") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [namespaces, namespaces/status, namespaces/finalize]}
  validations:
    - expression: >-
        ['hostlane.io/allow-lane', 'hostlane.io/max-egress-bandwidth', 'hostlane.io/max-ingress-bandwidth'].all(key,
        object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])
        || ['patch', 'update'].exists(verb, authorizer.group('').resource('namespaces').check(verb).allowed())
      reason: Forbidden
      message: only those who may edit every namespace can change hostlane.io/allow-lane or a hostlane.io/max-*-bandwidth
---
{{ include "hostlane.admissionBinding" (list . "ceilings") }}
---
# Kubernetes fills a Secret of another type with any account's token, which the controller could then read.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hostlane.clusterMetadata" (list . "authority") | nindent 2 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [secrets], resourceNames: [hostlane-ca]}
  validations:
    - expression: >-
        request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:hostlane-controller'
        || object.type == 'Opaque'
      message: the Secret hostlane-ca must be of type Opaque
---
{{ include "hostlane.admissionBinding" (list . "authority") }}
---
# The uninstall hook could neither run nor say why without its image, so it is refused before it exists.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "hostlane.clusterMetadata" (list . "image") | nindent 2 }}
spec:
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: Pod}
  matchConstraints:
    resourceRules:
      - {apiGroups: [apps], apiVersions: [v1], operations: [CREATE], resources: [daemonsets], resourceNames: [hostlane-uninstall]}
  validations:
    - expression: >-
        params.spec.containers[0].image != object.spec.template.spec.containers[0].image
        || !params.status.?containerStatuses.orValue([]).exists(it, it.state.?waiting.reason.orValue('').contains('Image'))
      messageExpression: >-
        'nothing was changed, and all of hostlane is still installed: ' + params.spec.nodeName
        + ' cannot get the image ' + params.spec.containers[0].image + ', which cleans the nodes. '
        + 'Go back to an image that works with "helm rollback", and uninstall again. Or uninstall with --no-hooks, '
        + 'which leaves every node its links, rules and files, and remove those by applying deploy/uninstall.yaml'
---
{{ include "hostlane.admissionBinding" (list . "image") }}
  paramRef:
    namespace: {{ .Release.Namespace }}
    selector:
      matchLabels:
        {{- include "hostlane.selector" "router" | nindent 8 }}
    parameterNotFoundAction: Allow
