// The flow table: each pod's TCP and UDP flows on either path, until the router has recorded their end.
// src/flows.rs mirrors it. Nothing here decides what becomes of a packet.
#pragma once

#include "../shortcut/packet.h"

// A sequence number that is further than this from the last one is taken for another connection's.
#define SEQUENCE_WINDOW (1 << 24)

enum side { SENT, RECEIVED };

// As the pod sees the flow. Ports are in host byte order.
struct flow_key {
	// The pod's link, or on the lane its sandbox.
	__u64 owner;
	struct address peer;
	__u16 local_port;
	__u16 peer_port;
	__u32 protocol;
};

// Each flag has a byte of its own, since the two directions are counted on different CPUs.
struct flow {
	// In nanoseconds of CLOCK_MONOTONIC. A flow that was found under way has no beginning.
	__u64 began;
	__u64 ended;
	// Of payload, by side. What TCP sends again counts once.
	__u64 bytes[2];
	__u32 next_sequence[2];
	// Only on the lane: the pod behind a Service.
	struct address backend;
	__u16 backend_port;
	bool is_server;
	bool is_established;
	bool took_shortcut;
	bool has_finished[2];
	__u8 reserved;
};

// What has found no place in the table.
struct losses {
	__u64 flows;
	__u64 bytes[2];
};

MAP(flows, HASH, BPF_F_NO_PREALLOC, 65536, struct flow_key, struct flow);
// By owner: how many more flows it may add before the router's next sweep.
MAP(allowances, HASH, BPF_F_NO_PREALLOC, 8192, __u64, __s64);
MAP(losses, HASH, BPF_F_NO_PREALLOC, 8192, __u64, struct losses);

static __always_inline bool may_add_flow(__u64 owner)
{
	__s64 *left = bpf_map_lookup_elem(&allowances, &owner);
	if (!left || *left <= 0)
		return false;
	__sync_fetch_and_add(left, -1);
	return true;
}

static __always_inline struct flow *add_flow(struct flow_key *key, struct flow *flow)
{
	bpf_map_update_elem(&flows, key, flow, BPF_NOEXIST);
	return bpf_map_lookup_elem(&flows, key);
}

static __always_inline void count_loss(__u64 owner, bool is_flow, enum side side, __u32 bytes)
{
	struct losses *lost = bpf_map_lookup_elem(&losses, &owner);
	if (lost && is_flow)
		__sync_fetch_and_add(&lost->flows, 1);
	if (lost && bytes)
		__sync_fetch_and_add(&lost->bytes[side], bytes);
}

static __always_inline void name_flow(struct flow_key *key, __u32 link, struct tuple *tuple, enum side side)
{
	key->owner = link, key->protocol = tuple->protocol;
	key->peer = side == SENT ? tuple->destination : tuple->source;
	key->local_port = bpf_ntohs(tuple->ports[side]), key->peer_port = bpf_ntohs(tuple->ports[!side]);
}

// `length` is that of the IP packet.
static __always_inline __u32 payload_of(struct packet *packet, __u32 length)
{
	__u32 headers = ip_header_size(packet->tuple.ipv6) + transport_header_size(packet);
	return length > headers ? length - headers : 0;
}

static __always_inline void count_payload(struct flow *flow, struct packet *packet, enum side side, __u32 payload)
{
	if (packet->tuple.protocol == IPPROTO_TCP) {
		__u32 end = bpf_ntohl(packet->tcp.numbers[0]) + payload, next = flow->next_sequence[side];
		if (next && next - end < SEQUENCE_WINDOW)
			return;
		if (next && end - next < SEQUENCE_WINDOW)
			payload = end - next;
		flow->next_sequence[side] = end;
	}
	__sync_fetch_and_add(&flow->bytes[side], payload);
}
