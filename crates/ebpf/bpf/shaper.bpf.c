// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The shaper: sorts the packets of limited pods into HTB classes, paces their lane connections and marks
// their lane packets. It is attached only while a pod on the node has a limit.

#include <asm/socket.h>
#include <linux/pkt_cls.h>

#include "roce.h"
#include "segment.h"

// src/shaper.rs mirrors this. Zero means no limit.
struct limit {
	// In bytes per second.
	__u32 connection_rate;
	__u32 egress_class;
	__u32 ingress_class;
	__u32 dscp;
	// If the pod has an RDMA device: one RoCE packet in so many asks for an acknowledgement.
	__u16 egress_ack_spacing;
	__u16 ingress_ack_spacing;
	// The link that has the classes.
	__u32 device;
	// The shaper's own: when the probes that it has let by will have been earned, in nanoseconds.
	__u64 probes_repaid;
};

// By sandbox, and by the index of its veth.
MAP(limits, HASH, BPF_F_NO_PREALLOC, 4096, __u64, struct limit);
MAP(link_limits, HASH, BPF_F_NO_PREALLOC, 4096, __u64, struct limit);
// The class that has no room for a packet.
MAP(discard_class, ARRAY, 0, 1, __u32, __u32);
// On each paced socket: when what it has sent so far would have left at its rate, in nanoseconds.
MAP(paced, SK_STORAGE, BPF_F_NO_PREALLOC, 0, int, __u64);

// A classifier's answers. A match runs the filter's action, which redirects to the shaping device.
#define NO_MATCH 0
#define MATCH -1

#define SECOND 1000000000ULL
// How far a connection may run ahead of its rate: TCP does not pace its first segments.
#define GRACE_TIME (SECOND / 10)
#define GRACE_BYTES (128 * 1024ULL)
// As lane/client/pairs.rs has it.
#define FIRST_PROBE_PORT 61000
#define PROBE_SPACING (SECOND / 200)
#define PROBE_BURST (2 * SECOND)

static __always_inline struct limit *limit_of(void *sk)
{
	struct tag *tag = tag_of(sk);
	return tag ? bpf_map_lookup_elem(&limits, &tag->sandbox) : NULL;
}

static __always_inline int sort_into(struct __sk_buff *skb, __u32 class)
{
	// A packet that crosses stacked links, such as a VLAN and its parent, is charged once.
	if (!class || skb->priority == class)
		return NO_MATCH;
	skb->priority = class;
	return MATCH;
}

// The overlay: a limited pod's veth.

// In a full queue, the router's probes would seem to have met a filter. A pod can imitate them, but they carry
// nothing, and only so many skip the queue.
static __always_inline bool lets_probe_by(struct __sk_buff *skb, struct limit *limit)
{
	struct headers headers;
	struct tcp_start tcp;
	const __u32 longest = ETH_HLEN + sizeof(struct ipv6hdr) + sizeof(tcp) + 4;
	if (skb->len > longest || !read_headers(skb, ETH_HLEN, &headers) || headers.protocol != IPPROTO_TCP ||
	    bpf_skb_load_bytes(skb, headers.offset, &tcp, sizeof(tcp)) ||
	    !(tcp.flags & (TCP_FLAG_SYN_BIT | TCP_FLAG_RST_BIT)) ||
	    (bpf_ntohs(tcp.source) < FIRST_PROBE_PORT && bpf_ntohs(tcp.destination) < FIRST_PROBE_PORT))
		return false;
	__u64 now = bpf_ktime_get_ns(), repaid = limit->probes_repaid > now ? limit->probes_repaid : now;
	if (repaid > now + PROBE_BURST)
		return false;
	limit->probes_repaid = repaid + PROBE_SPACING;
	return true;
}

static __always_inline struct limit *limit_of_link(struct __sk_buff *skb)
{
	__u64 link = skb->ifindex;
	skb->priority = 0;
	struct limit *limit = bpf_map_lookup_elem(&link_limits, &link);
	return limit && !lets_probe_by(skb, limit) ? limit : NULL;
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	struct limit *limit = limit_of_link(skb);
	__u32 *discard = only_entry(&discard_class);
	if (!limit || !discard || !sort_into(skb, limit->egress_class))
		return NO_MATCH;
	if (!ready_roce(skb, limit->egress_ack_spacing))
		return MATCH;
	// A queue pair goes on retrying while any packet of its own is left, so one with a backlog could not be
	// destroyed. A clone belongs to nobody.
	bpf_clone_redirect(skb, limit->device, 0);
	return sort_into(skb, *discard);
}

SEC("tc")
int to_pod(struct __sk_buff *skb)
{
	struct limit *limit = limit_of_link(skb);
	if (!limit)
		return NO_MATCH;
	ready_roce(skb, limit->ingress_ack_spacing);
	return sort_into(skb, limit->ingress_class);
}

// The lane. What a pod sends is sorted on the node's uplinks and its loopback, and what it receives on the
// namespace's link.

static __always_inline __u32 payload_of(struct __sk_buff *skb)
{
	struct headers headers;
	struct tcp_start tcp;
	if (!read_headers(skb, ETH_HLEN, &headers) || bpf_skb_load_bytes(skb, headers.offset, &tcp, sizeof(tcp)))
		return 0;
	return skb->len - headers.offset - (tcp.length >> 4) * 4;
}

// Pacing is a socket option, which the pod can change. This is what makes that pointless.
static __always_inline bool outruns_pacing(struct __sk_buff *skb, struct bpf_sock *sk, __u64 rate)
{
	__u64 payload = payload_of(skb);
	__u64 *due = bpf_sk_storage_get(&paced, sk, 0, BPF_SK_STORAGE_GET_F_CREATE);
	if (!due || !payload)
		return false;
	__u64 now = bpf_ktime_get_ns();
	__u64 start = *due > now ? *due : now;
	if (start - now > GRACE_TIME + GRACE_BYTES * SECOND / rate)
		return true;
	*due = start + payload * SECOND / (rate + rate / 32);
	return false;
}

// The lane's packets are the only TCP on that link.
static __always_inline bool is_to_be_encrypted(struct __sk_buff *skb)
{
	struct headers headers;
	struct namespace *lane = only_entry(&namespace);
	return lane && skb->ifindex == lane->encrypted_link && read_headers(skb, ETH_HLEN, &headers) &&
	       headers.protocol == IPPROTO_TCP;
}

SEC("tc")
int lane_out(struct __sk_buff *skb)
{
	// Back from its class, a packet may skip one action. Left unused, that would make it skip `hairpin_in`, or
	// the filter into WireGuard.
	if (skb->priority && (skb->mark == HAIRPIN || is_to_be_encrypted(skb)))
		return MATCH;
	struct bpf_sock *sender = skb->sk;
	if (!sender)
		return NO_MATCH;
	// A SYN-ACK belongs to its companion.
	struct bpf_sock *listener = bpf_get_listener_sock(sender);
	struct bpf_sock *sk = listener ? listener : bpf_sk_fullsock(sender);
	struct limit *limit = sk ? limit_of(sk) : NULL;
	__u32 *discard = limit ? only_entry(&discard_class) : NULL;
	// WireGuard's packet still belongs to the socket, which has already paid for it.
	struct headers headers;
	if (!discard || !read_headers(skb, ETH_HLEN, &headers) || headers.protocol != IPPROTO_TCP)
		return NO_MATCH;

	__u32 rate = limit->connection_rate;
	bool charged = limit->egress_class && skb->priority == limit->egress_class;
	if (rate && !listener && !charged && outruns_pacing(skb, sk, rate))
		return sort_into(skb, *discard);
	if (limit->dscp)
		set_dscp(skb, limit->dscp);
	return sort_into(skb, limit->egress_class);
}

static __always_inline __u32 receivers_class(struct __sk_buff *skb, __u64 netns)
{
	struct headers headers;
	bool is_tcp = read_headers(skb, ETH_HLEN, &headers) && headers.protocol == IPPROTO_TCP;
	struct bpf_sock *receiver = is_tcp ? receiver_of(skb, &headers, netns) : NULL;
	if (!receiver)
		return 0;
	// Any node can send to a companion, and must not use up its pod's limit by that.
	struct bpf_sock *sk = receiver->state == BPF_TCP_LISTEN ? NULL : bpf_sk_fullsock(receiver);
	struct limit *limit = sk ? limit_of(sk) : NULL;
	bpf_sk_release(receiver);
	return limit ? limit->ingress_class : 0;
}

SEC("tc")
int lane_in(struct __sk_buff *skb)
{
	struct namespace *lane = only_entry(&namespace);
	return lane ? sort_into(skb, receivers_class(skb, lane->id)) : NO_MATCH;
}

// Between two pods of one node, a packet would meet neither filter. If either pod has a limit, it goes from the
// namespace's loopback out through the boundary, over the node's loopback, and in again.

SEC("tc")
int hairpin_out(struct __sk_buff *skb)
{
	struct namespace *lane = only_entry(&namespace);
	struct bpf_sock *sender = skb->sk;
	struct bpf_sock *sk = sender ? bpf_sk_fullsock(sender) : NULL;
	struct limit *limit = sk ? limit_of(sk) : NULL;
	bool is_limited = (limit && (limit->egress_class || limit->connection_rate)) ||
			  receivers_class(skb, BPF_F_CURRENT_NETNS);
	return lane && is_limited ? bpf_redirect(lane->inner_link, 0) : TC_ACT_UNSPEC;
}

SEC("tc")
int hairpin_in(struct __sk_buff *skb)
{
	struct namespace *lane = skb->mark == HAIRPIN ? only_entry(&namespace) : NULL;
	return lane ? bpf_redirect(lane->link, 0) : TC_ACT_UNSPEC;
}

// Pacing.

// `socket` is whatever the program's type passes to bpf_setsockopt.
static __always_inline void pace(void *socket, void *sk)
{
	struct limit *limit = limit_of(sk);
	__u32 rate = limit ? limit->connection_rate : 0;
	if (rate)
		bpf_sk_storage_get(&paced, sk, 0, BPF_SK_STORAGE_GET_F_CREATE);
	else if (!bpf_sk_storage_delete(&paced, sk))
		rate = ~0U;
	if (rate)
		bpf_setsockopt(socket, SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof(rate));
}

SEC("sockops")
int pace_new(struct bpf_sock_ops *ops)
{
	if (ops->op != BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB && ops->op != BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB)
		return ALLOW;
	struct bpf_sock *sk = ops->sk;
	if (sk)
		pace(ops, sk);
	return ALLOW;
}

struct bpf_iter__tcp {
	void *meta;
	void *sk_common;
};

SEC("iter/tcp")
int pace_all(struct bpf_iter__tcp *iterator)
{
	void *common = iterator->sk_common;
	struct tcp_sock *sk = common ? bpf_skc_to_tcp_sock(common) : NULL;
	if (sk)
		pace(sk, sk);
	return 0;
}

char LICENSE[] SEC("license") = "GPL";
