  # Appended to cluster.yaml for the locally built node image, which has its own etcd and the lab's CoreDNS.
  - |
    kind: ClusterConfiguration
    etcd:
      local: {imageTag: 3.5.16-0}
  - |
    kind: InitConfiguration
    skipPhases: [preflight, addon/coredns]
