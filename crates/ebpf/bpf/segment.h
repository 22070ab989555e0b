// Reading the headers of a lane packet, as tc sees it. The boundary lets none out that has IP options or
// extension headers.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "maps.h"
#include "syn_option.h"

#define LOOPBACK 1
#define IP_DONT_FRAGMENT 0x4000

// An IP header, and the eight bytes after it: all that an ICMP error is sure to quote.
struct headers {
	struct address source;
	struct address destination;
	__be16 ports[2];
	// Where the ports lie.
	__u32 offset;
	__u8 protocol;
	__u8 dscp;
	bool ipv6;
	bool may_fragment;
};

static __always_inline bool read_headers(struct __sk_buff *skb, __u32 offset, struct headers *headers)
{
	if (skb->protocol == bpf_htons(ETH_P_IP)) {
		struct {
			struct iphdr ip;
			__be16 ports[2];
		} start;
		if (!load(skb, offset, &start, sizeof(start)) || start.ip.ihl != 5 ||
		    start.ip.frag_off & bpf_htons(IP_FRAGMENT))
			return false;
		*headers = (struct headers){
			mapped(start.ip.saddr), mapped(start.ip.daddr), { start.ports[0], start.ports[1] },
			offset + sizeof(start.ip), start.ip.protocol, start.ip.tos >> 2,
			.may_fragment = !(start.ip.frag_off & bpf_htons(IP_DONT_FRAGMENT)),
		};
		return true;
	}
	struct {
		struct ipv6_header ip;
		__be16 ports[2];
	} start;
	if (skb->protocol != bpf_htons(ETH_P_IPV6) || !load(skb, offset, &start, sizeof(start)))
		return false;
	*headers = (struct headers){
		start.ip.source, start.ip.destination, { start.ports[0], start.ports[1] },
		offset + sizeof(struct ipv6hdr), start.ip.protocol, bpf_ntohl(start.ip.first) >> 22 & 0x3f,
		.ipv6 = true,
	};
	return true;
}

// The socket in the lane's namespace that would receive this, in any state. The caller releases it.
static __always_inline struct bpf_sock *receiver_of(struct __sk_buff *skb, struct headers *headers, __u64 netns)
{
	struct bpf_sock_tuple tuple = {};
	if (!headers->ipv6) {
		tuple.ipv4 = (typeof(tuple.ipv4)){ headers->source.word[3], headers->destination.word[3],
						   headers->ports[0], headers->ports[1] };
		return bpf_skc_lookup_tcp(skb, &tuple, sizeof(tuple.ipv4), netns, 0);
	}
	__builtin_memcpy(tuple.ipv6.saddr, &headers->source, sizeof(headers->source));
	__builtin_memcpy(tuple.ipv6.daddr, &headers->destination, sizeof(headers->destination));
	tuple.ipv6.sport = headers->ports[0];
	tuple.ipv6.dport = headers->ports[1];
	return bpf_skc_lookup_tcp(skb, &tuple, sizeof(tuple.ipv6), netns, 0);
}

// Replaces these bits of the 16 at `offset` in the IP header.
static __always_inline void set_bits(struct __sk_buff *skb, __u32 offset, __u16 bits, __u16 value)
{
	__be16 old;
	if (bpf_skb_load_bytes(skb, ETH_HLEN + offset, &old, sizeof(old)))
		return;
	__be16 new = bpf_htons((bpf_ntohs(old) & ~bits) | value);
	if (!bpf_skb_store_bytes(skb, ETH_HLEN + offset, &new, sizeof(new), 0) && skb->protocol == bpf_htons(ETH_P_IP))
		bpf_l3_csum_replace(skb, ETH_HLEN + __builtin_offsetof(struct iphdr, check), old, new, sizeof(new));
}

static __always_inline void set_dscp(struct __sk_buff *skb, __u32 dscp)
{
	int shift = skb->protocol == bpf_htons(ETH_P_IP) ? 2 : 6;
	set_bits(skb, 0, 0x3f << shift, dscp << shift);
}
