apiVersion: v2
name: hostlane
description: A Kubernetes network plugin that moves pod-to-pod TCP onto host sockets
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
keywords: [cni, networking, network-policy, ebpf]
annotations:
  artifacthub.io/license: Apache-2.0
