apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  x509: {clientCAFile: $LAB_DIR/pki/ca.crt}
tlsCertFile: $LAB_DIR/pki/$MACHINE.crt
tlsPrivateKeyFile: $LAB_DIR/pki/$MACHINE.key
clusterDNS: ["$DNS_ADDRESS"]
clusterDomain: cluster.local
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
allowedUnsafeSysctls: ["net.*"]
maxPods: 250
kubeAPIQPS: 500
kubeAPIBurst: 1000

# Take the machine as it is.
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0

# The disk is not the node's to manage, and a collected image could never be pulled again.
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
