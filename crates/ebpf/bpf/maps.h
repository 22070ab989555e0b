// The guard's maps. They are pinned, so their layout is a stored format: src/guard/records.rs mirrors it,
// and a change needs a new version directory. Ports are in host byte order.
#pragma once

#include "common.h"

enum role {
	ROLE_SPARE = 1,
	ROLE_CLIENT,
	ROLE_COMPANION,
	ROLE_SERVER,
};

// Options that a pod may set and read back, but that never reach the host socket.
enum shadow {
	// The layout has two unused places first.
	SHADOW_MARK = 2,
	SHADOW_V6ONLY,
	SHADOW_REUSEADDR,
	SHADOW_REUSEPORT,
	SHADOWS,
};

// On every host socket that a pod may hold. An accepted socket starts with a copy of its companion's.
struct tag {
	__u64 sandbox;
	__u64 port_id;
	__u64 ticket;
	struct address local;
	// What the program sees, which for a Service is the ClusterIP; and the pod behind that.
	struct address peer;
	struct address peer_pod;
	__u16 local_port;
	__u16 peer_port;
	__u16 peer_pod_port;
	__u16 role;
	__u32 slot;
	__u32 reserved;
	__s32 shadow[SHADOWS];
};

// A sandbox that may use the lane.
struct pod {
	__u32 max_connections;
	// The guard's own. In the lower half, the source ports left in TIME_WAIT during the period in the upper.
	__u32 time_waits;
};

struct usage {
	__u64 dialed;
	__u64 accepted;
	__u64 closed;
	// Spares whose last descriptor is gone, whether or not they were used.
	__u64 released;
	// Of closed connections.
	__u64 bytes_sent;
	__u64 bytes_received;
};

struct grant_key {
	__u64 sandbox;
	struct address destination;
	__u16 port;
	__u16 reserved[3];
};

// Connections that have closed, and how many of them carried too little to gain from the lane.
struct close_counts {
	__u64 closed;
	__u64 short_lived;
};

struct grant {
	__u64 id;
	__u64 last_used;
	struct close_counts close_counts;
	struct address source;
	__u32 routes;
	__u32 reserved;
};

struct route_key {
	__u64 grant;
	__u64 index;
};

// One backend of a grant.
struct route {
	__u64 lease;
	__u64 ticket;
	struct address own_node;
	struct address node;
	struct address pod;
	__u16 lane_port;
	__u16 pod_port;
	__u32 reserved;
};

// Admits one client pod, from one node, to one lane port.
struct ticket {
	__u64 port_id;
	struct address client_node;
	struct address client;
	struct address server;
};

// A lane port. Each listener behind it has a slot: the lane port << 16 | an index below `slots`.
struct lane_port {
	__u64 id;
	__u64 sandbox;
	struct address bound;
	__u16 port;
	__u16 slots;
	// Of the listeners' sockets.
	__u16 ipv6;
	__u16 ipv6_only;
};

// The connections of one slot.
struct accept_counts {
	__u64 arrived;
	struct close_counts close_counts;
};

struct handshake_key {
	struct address client_node;
	__u16 client_port;
	__u16 lane_port;
};

// Who sent an admitted SYN. Kept here because the kernel keeps nothing under SYN cookies.
struct handshake {
	__u64 ticket;
	struct address client;
	struct address server;
	__u16 shown_port;
	__u16 reserved[3];
};

// The lane's network namespace, and its link as the node and as the namespace number it.
struct namespace {
	__u64 cookie;
	// By which the node's namespace knows it.
	__u32 id;
	__u32 link;
	__u32 inner_link;
	// The node's link to the nodes that encrypt, or zero.
	__u32 encrypted_link;
};

// A node that the lane reaches, by its address. This node is one too, over its loopback.
struct peer {
	struct address own_node;
	// Spares each packet a second route lookup.
	struct address next_hop;
	__u32 uplink;
};

// By port, in network byte order.
struct port_set {
	bool has[1 << 16];
};

MAP(tags, SK_STORAGE, BPF_F_NO_PREALLOC | BPF_F_CLONE, 0, int, struct tag);
MAP(pods, HASH, BPF_F_NO_PREALLOC, 4096, __u64, struct pod);
MAP(usages, HASH, BPF_F_NO_PREALLOC, 4096, __u64, struct usage);

MAP(grants, HASH, BPF_F_NO_PREALLOC, 65536, struct grant_key, struct grant);
MAP(routes, HASH, BPF_F_NO_PREALLOC, 131072, struct route_key, struct route);
// Deadlines, in nanoseconds of CLOCK_MONOTONIC.
MAP(leases, HASH, BPF_F_NO_PREALLOC, 8192, __u64, __u64);

MAP(tickets, HASH, BPF_F_NO_PREALLOC, 131072, __u64, struct ticket);
MAP(lane_ports, HASH, BPF_F_NO_PREALLOC, 16384, __u32, struct lane_port);
MAP(handshakes, LRU_HASH, 0, 32768, struct handshake_key, struct handshake);
// By slot. The kernel takes a socket out of a sockhash when it closes, and holds no descriptor of it.
MAP(listeners, SOCKHASH, 0, 16384, __u32, __u64);
MAP(companions, SOCKHASH, 0, 16384, __u32, __u64);
// By sandbox: until when it may have a listener that it could not show to the router. A deadline, as of a lease.
MAP(unlisted, LRU_HASH, 0, 1024, __u64, __u64);
MAP(accept_counts, HASH, BPF_F_NO_PREALLOC, 16384, __u32, struct accept_counts);

MAP(namespace, ARRAY, 0, 1, __u32, struct namespace);
MAP(peers, HASH, BPF_F_NO_PREALLOC, 16384, struct address, struct peer);
// Every lane port that a SYN has been sent to. Nodes differ in their ranges while a change rolls out.
MAP(ports_in_use, ARRAY, 0, 1, __u32, struct port_set);
// Whether some pod has a limit on what it receives.
MAP(shaped, ARRAY, 0, 1, __u32, __u32);

#define ALLOW 1
// Marks a packet between two pods of one node, on its way from the boundary back to the shaper.
#define HAIRPIN 0x686c0002

static __always_inline int refuse(int error)
{
	bpf_set_retval(-error);
	return 0;
}

static __always_inline struct tag *tag_of(void *sk)
{
	return bpf_sk_storage_get(&tags, sk, 0, 0);
}
