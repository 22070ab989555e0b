// Doing to a packet what the node did to an earlier one of its flow.
#pragma once

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "packet.h"

#define TCP_CHECKSUM 16
#define UDP_CHECKSUM 6
// Linux refuses these flags before 6.3, which leaves a packet of the other family to the slow path.
#define DECAP_TO_IPV4 (1ULL << 7)
#define DECAP_TO_IPV6 (1ULL << 8)

// A frame's headers, up to the pod's own IP header.
struct wrapping {
	// Aligns the IP header.
	__u16 unused;
	struct ethhdr link;
	union {
		struct {
			struct iphdr ipv4;
			struct tunnel over_ipv4;
		};
		struct {
			struct ipv6_header ipv6;
			struct tunnel over_ipv6;
		};
	};
} __attribute__((aligned(8)));

// How a packet left the node.
struct outcome {
	struct tuple tuple;
	struct wrapping wrapping;
	__u32 link;
	__u32 priority;
	__u32 mark;
	// Of the wrapping, past its Ethernet header. Zero on the way to a pod.
	__u16 tunnel_size;
	__u16 skips_link;
};

static __always_inline __u64 sum_of(const void *words, const __u32 size)
{
	__u64 sum = 0;
	for (__u32 word = 0; word < size / sizeof(__u32); word++)
		sum += ((const word_alias *)words)[word];
	return sum;
}

static __always_inline __u16 fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return (sum & 0xffff) + (sum >> 16);
}

// What turns the one sum into the other.
static __always_inline __u16 difference(__u64 old, __u64 new)
{
	return fold((__u16)~fold(old) + new);
}

static __always_inline __u64 sum_of_addresses(const struct tuple *tuple)
{
	return sum_of(tuple, 2 * sizeof(struct address));
}

static __always_inline __be32 with_traffic_class(__be32 first, __u32 traffic_class)
{
	return (first & ~bpf_htonl(0xff << 20)) | bpf_htonl(traffic_class << 20);
}

// Rewrites the IP header that follows the Ethernet header or the new tunnel's. Returns an error, or for IPv6 the header's sum:
// IPv4's sums to nothing.
static __always_inline long rewrite_ip(struct __sk_buff *skb, __u32 offset, struct tuple *new, __u8 ecn)
{
	if (new->ipv6) {
		struct ipv6_header ip;
		if (!load(skb, offset, &ip, sizeof(ip)))
			return -1;
		ip.first = with_traffic_class(ip.first, new->dscp << 2 | ecn);
		ip.hops = new->hops, ip.source = new->source, ip.destination = new->destination;
		return bpf_skb_store_bytes(skb, offset, &ip, sizeof(ip), BPF_F_RECOMPUTE_CSUM) ?: fold(sum_of(&ip, sizeof(ip)));
	}
	struct iphdr ip;
	if (!load(skb, offset, &ip, sizeof(ip)))
		return -1;
	// A wrong checksum stays wrong.
	__u64 old = sum_of(&ip, sizeof(ip));
	ip.tos = new->dscp << 2 | ecn, ip.ttl = new->hops;
	ip.saddr = new->source.word[3], ip.daddr = new->destination.word[3];
	ip.check = ~fold((__u16)~ip.check + difference(old, sum_of(&ip, sizeof(ip))));
	return bpf_skb_store_bytes(skb, offset, &ip, sizeof(ip), 0);
}

static __always_inline bool rewrite_transport(struct __sk_buff *skb, __u32 offset, struct tuple *old, struct tuple *new)
{
	__u32 old_ports = *(word_alias *)old->ports, new_ports = *(word_alias *)new->ports;
	if (old_ports == new_ports && same_address(&old->source, &new->source) &&
	    same_address(&old->destination, &new->destination))
		return true;
	bool is_tcp = new->protocol == IPPROTO_TCP;
	__u32 checksum = offset + (is_tcp ? TCP_CHECKSUM : UDP_CHECKSUM), flags = is_tcp ? 0 : BPF_F_MARK_MANGLED_0;
	__u16 change = difference(sum_of_addresses(old), sum_of_addresses(new));
	return !bpf_l4_csum_replace(skb, checksum, 0, change, flags | BPF_F_PSEUDO_HDR) &&
	       !bpf_l4_csum_replace(skb, checksum, old_ports, new_ports, flags | sizeof(new_ports)) &&
	       !bpf_skb_store_bytes(skb, offset, &new_ports, sizeof(new_ports), 0);
}

// `length` is the outer IP packet's. A tunnel packet that is cut up later can have no UDP checksum, so none has.
static __always_inline void fill_ipv4(struct wrapping *wrapping, __u32 length, __u8 ecn)
{
	struct iphdr *ip = &wrapping->ipv4;
	ip->tos = (ip->tos & ~ECN_BITS) | ecn;
	ip->tot_len = bpf_htons(length), ip->id = bpf_get_prandom_u32(), ip->check = 0;
	ip->check = ~fold(sum_of(ip, sizeof(*ip)));
	wrapping->over_ipv4.udp.len = bpf_htons(length - sizeof(*ip));
	wrapping->over_ipv4.udp.check = 0;
}

// IPv6 demands a UDP checksum. The inner segment's own checksum makes it sum to the inverse of its pseudo-header,
// so its payload need not be read.
static __always_inline void fill_ipv6(struct wrapping *wrapping, __u32 length, __u8 ecn, struct tuple *inner,
				      __u16 inner_ip_sum)
{
	struct ipv6_header *ip = &wrapping->ipv6;
	struct tunnel *tunnel = &wrapping->over_ipv6;
	ip->first = (ip->first & ~bpf_htonl(ECN_BITS << 20)) | bpf_htonl(ecn << 20);
	ip->length = tunnel->udp.len = bpf_htons(length - sizeof(*ip));
	tunnel->udp.check = 0;

	// The prefix of a mapped address sums to nothing.
	__u16 segment = length - tunnel_size(true) - ip_header_size(inner->ipv6);
	__u64 inner_pseudo = sum_of_addresses(inner) + bpf_htons(inner->protocol) + bpf_htons(segment);
	__u64 pseudo = sum_of(&ip->source, 2 * sizeof(ip->source)) + bpf_htons(IPPROTO_UDP) + ip->length;
	__u64 headers = sum_of(tunnel, __builtin_offsetof(struct tunnel, inner.h_proto)) + tunnel->inner.h_proto;
	tunnel->udp.check = (__u16)~fold(pseudo + headers + inner_ip_sum + (__u16)~fold(inner_pseudo)) ?: 0xffff;
}

// Adds room for the tunnel's headers, or takes them off. If it fails, the packet is as it was.
static __always_inline bool resize(struct __sk_buff *skb, struct packet *packet, struct outcome *outcome)
{
	__u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET;
	if (outcome->tunnel_size) {
		bool over_ipv6 = outcome->tunnel_size == tunnel_size(true);
		flags |= (over_ipv6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4) |
			 BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH | BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN);
		return !bpf_skb_adjust_room(skb, outcome->tunnel_size, BPF_ADJ_ROOM_MAC, flags);
	}
	if (packet->offset == ETH_HLEN)
		return true;
	if (packet->offset != ETH_HLEN + tunnel_size(packet->tuple.ipv6))
		flags |= packet->tuple.ipv6 ? DECAP_TO_IPV6 : DECAP_TO_IPV4;
	if (bpf_skb_adjust_room(skb, ETH_HLEN - packet->offset, BPF_ADJ_ROOM_MAC, flags))
		return false;
	// One of the checksums that the card has verified was the tunnel's.
	bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
	return true;
}

// For a packet that has been resized.
static __always_inline int replay(struct __sk_buff *skb, struct packet *packet, struct outcome *outcome)
{
	struct wrapping *wrapping = &outcome->wrapping;
	__u32 offset = ETH_HLEN + outcome->tunnel_size, length = skb->len - ETH_HLEN;
	long ip_sum = rewrite_ip(skb, offset, &outcome->tuple, packet->ecn), failed;
	if (ip_sum < 0 || !rewrite_transport(skb, offset + ip_header_size(packet->tuple.ipv6), &packet->tuple, &outcome->tuple))
		return TC_ACT_SHOT;
	if (outcome->tunnel_size == tunnel_size(false)) {
		fill_ipv4(wrapping, length, packet->ecn);
		failed = bpf_skb_store_bytes(skb, 0, &wrapping->link, ETH_HLEN + tunnel_size(false), 0);
	} else if (outcome->tunnel_size) {
		fill_ipv6(wrapping, length, packet->ecn, &outcome->tuple, ip_sum);
		failed = bpf_skb_store_bytes(skb, 0, &wrapping->link, ETH_HLEN + tunnel_size(true), 0);
	} else {
		failed = bpf_skb_store_bytes(skb, 0, &wrapping->link, ETH_HLEN, 0);
	}
	if (failed)
		return TC_ACT_SHOT;
	if (outcome->skips_link) {
		// As crossing the link would. The failsafe has made it a broadcast.
		skb->priority = skb->mark = 0;
		bpf_skb_change_type(skb, PACKET_HOST);
		return bpf_redirect_peer(outcome->link, 0);
	}
	skb->priority = outcome->priority, skb->mark = outcome->mark;
	return bpf_redirect(outcome->link, 0);
}
