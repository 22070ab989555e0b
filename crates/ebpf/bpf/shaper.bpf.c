// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The shaper: sorts the packets of limited pods into HTB classes, paces their lane connections and marks
// their lane packets. It is attached only while a pod on the node has a limit.

#include <asm/socket.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>

#include "maps.h"

// src/shaper.rs mirrors this. Zero means no limit.
struct limit {
	// In bytes per second.
	__u32 connection_rate;
	__u32 egress_class;
	__u32 ingress_class;
	__u32 dscp;
};

struct settings {
	__u32 first_lane_port;
	__u32 last_lane_port;
	// Has no room for a packet.
	__u32 discard_class;
};

// By sandbox, and by the index of its veth.
MAP(limits, HASH, BPF_F_NO_PREALLOC, 4096, __u64, struct limit);
MAP(link_limits, HASH, BPF_F_NO_PREALLOC, 4096, __u64, struct limit);
MAP(settings, ARRAY, 0, 1, __u32, struct settings);
// On each paced socket: when what it has sent so far would have left at its rate, in nanoseconds.
MAP(paced, SK_STORAGE, BPF_F_NO_PREALLOC, 0, int, __u64);

// A classifier's answers. A match runs the filter's action, which redirects to the shaping device.
#define NO_MATCH 0
#define MATCH -1

#define SECOND 1000000000ULL
// How far a connection may run ahead of its rate: TCP does not pace its first segments.
#define GRACE_TIME (SECOND / 10)
#define GRACE_BYTES (128 * 1024ULL)

static __always_inline struct settings *the_settings(void)
{
	__u32 only = 0;
	return bpf_map_lookup_elem(&settings, &only);
}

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

static __always_inline struct limit *limit_of_link(struct __sk_buff *skb)
{
	__u64 link = skb->ifindex;
	skb->priority = 0;
	return bpf_map_lookup_elem(&link_limits, &link);
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	struct limit *limit = limit_of_link(skb);
	return limit ? sort_into(skb, limit->egress_class) : NO_MATCH;
}

SEC("tc")
int to_pod(struct __sk_buff *skb)
{
	struct limit *limit = limit_of_link(skb);
	return limit ? sort_into(skb, limit->ingress_class) : NO_MATCH;
}

// The lane: the node's uplinks and its loopback.

struct segment {
	struct bpf_sock_tuple tuple;
	__u32 tuple_size;
	__u32 payload;
	struct tcphdr tcp;
};

// Nodes send lane packets with no IP options or extension headers.
static __always_inline bool read_segment(struct __sk_buff *skb, struct segment *segment)
{
	struct tcphdr *tcp = &segment->tcp;
	__u32 offset = ETH_HLEN;
	if (skb->protocol == bpf_htons(ETH_P_IP)) {
		struct iphdr ip;
		if (bpf_skb_load_bytes(skb, offset, &ip, sizeof(ip)) || ip.protocol != IPPROTO_TCP ||
		    bpf_skb_load_bytes(skb, offset += sizeof(ip), tcp, sizeof(*tcp)))
			return false;
		segment->tuple.ipv4 = (typeof(segment->tuple.ipv4)){ ip.saddr, ip.daddr, tcp->source, tcp->dest };
		segment->tuple_size = sizeof(segment->tuple.ipv4);
	} else {
		struct ipv6hdr ip;
		if (skb->protocol != bpf_htons(ETH_P_IPV6) || bpf_skb_load_bytes(skb, offset, &ip, sizeof(ip)) ||
		    ip.nexthdr != IPPROTO_TCP || bpf_skb_load_bytes(skb, offset += sizeof(ip), tcp, sizeof(*tcp)))
			return false;
		__builtin_memcpy(segment->tuple.ipv6.saddr, &ip.saddr, sizeof(ip.saddr));
		__builtin_memcpy(segment->tuple.ipv6.daddr, &ip.daddr, sizeof(ip.daddr));
		segment->tuple.ipv6.sport = tcp->source;
		segment->tuple.ipv6.dport = tcp->dest;
		segment->tuple_size = sizeof(segment->tuple.ipv6);
	}
	segment->payload = skb->len - offset - tcp->doff * 4;
	return true;
}

static __always_inline void mark(struct __sk_buff *skb, __u32 dscp)
{
	// Both versions keep the field within their first 16 bits.
	__be16 old;
	if (bpf_skb_load_bytes(skb, ETH_HLEN, &old, sizeof(old)))
		return;
	bool ipv4 = skb->protocol == bpf_htons(ETH_P_IP);
	int shift = ipv4 ? 2 : 6;
	__be16 new = bpf_htons((bpf_ntohs(old) & ~(0x3f << shift)) | dscp << shift);
	if (!bpf_skb_store_bytes(skb, ETH_HLEN, &new, sizeof(new), 0) && ipv4)
		bpf_l3_csum_replace(skb, ETH_HLEN + __builtin_offsetof(struct iphdr, check), old, new, sizeof(new));
}

// Pacing is a socket option, which the pod can change. This is what makes that pointless.
static __always_inline bool outruns_pacing(struct __sk_buff *skb, struct bpf_sock *sk, __u64 rate)
{
	struct segment segment = {};
	__u64 *due = bpf_sk_storage_get(&paced, sk, 0, BPF_SK_STORAGE_GET_F_CREATE);
	if (!due || !read_segment(skb, &segment) || !segment.payload)
		return false;
	__u64 now = bpf_ktime_get_ns();
	__u64 start = *due > now ? *due : now;
	if (start - now > GRACE_TIME + GRACE_BYTES * SECOND / rate)
		return true;
	*due = start + segment.payload * SECOND / (rate + rate / 32);
	return false;
}

SEC("tc")
int lane_out(struct __sk_buff *skb)
{
	struct bpf_sock *sender = skb->sk;
	if (!sender)
		return NO_MATCH;
	// A SYN-ACK belongs to its companion.
	struct bpf_sock *listener = bpf_get_listener_sock(sender);
	struct bpf_sock *sk = listener ? listener : bpf_sk_fullsock(sender);
	struct limit *limit = sk ? limit_of(sk) : NULL;
	struct settings *settings = limit ? the_settings() : NULL;
	if (!settings)
		return NO_MATCH;

	__u32 rate = limit->connection_rate;
	bool charged = limit->egress_class && skb->priority == limit->egress_class;
	if (rate && !listener && !charged && outruns_pacing(skb, sk, rate))
		return sort_into(skb, settings->discard_class);
	if (limit->dscp)
		mark(skb, limit->dscp);
	return sort_into(skb, limit->egress_class);
}

static __always_inline bool is_lane_port(struct settings *settings, __be16 port)
{
	return bpf_ntohs(port) >= settings->first_lane_port && bpf_ntohs(port) <= settings->last_lane_port;
}

SEC("tc")
int lane_in(struct __sk_buff *skb)
{
	struct segment segment = {};
	struct settings *settings = the_settings();
	if (!settings || !read_segment(skb, &segment) ||
	    !(is_lane_port(settings, segment.tcp.source) || is_lane_port(settings, segment.tcp.dest)))
		return NO_MATCH;
	struct bpf_sock *sk = segment.tuple_size == sizeof(segment.tuple.ipv4) ?
		bpf_sk_lookup_tcp(skb, &segment.tuple, sizeof(segment.tuple.ipv4), BPF_F_CURRENT_NETNS, 0) :
		bpf_sk_lookup_tcp(skb, &segment.tuple, sizeof(segment.tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
	if (!sk)
		return NO_MATCH;
	// Anyone can send to a companion, and must not use up its pod's limit by that.
	struct limit *limit = sk->state == BPF_TCP_LISTEN ? NULL : limit_of(sk);
	bpf_sk_release(sk);
	return limit ? sort_into(skb, limit->ingress_class) : NO_MATCH;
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
