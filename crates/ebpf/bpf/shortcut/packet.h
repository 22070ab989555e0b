// Reading a pod's packet, bare or inside the tunnel's headers.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>

#include "../common.h"

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10
#define ECN_BITS 3
#define VXLAN_HAS_VNI 0x08000000

// One direction of a connection.
struct tuple {
	struct address source;
	struct address destination;
	__be16 ports[2];
	__u8 protocol;
	bool ipv6;
	// Not part of its name, but the node treats a packet by these too.
	__u8 hops;
	__u8 dscp;
} __attribute__((aligned(8)));

// What follows the outer IP header.
struct tunnel {
	struct udphdr udp;
	__be32 flags;
	__be32 vni;
	struct ethhdr inner;
};

struct packet {
	struct tuple tuple;
	// Where the IP header lies.
	__u32 offset;
	// What follows the ports.
	union {
		__u32 words[3];
		struct {
			__be32 numbers[2];
			__u8 length;
			__u8 flags;
		} tcp;
		struct {
			__be16 length;
			__be16 checksum;
		} udp;
	};
	__u8 ecn;
};

// Left to itself, the compiler gives each field eight bytes of a stack that has only 512.
static __always_inline void keep_whole(void *structure)
{
	asm volatile("" : : "r"(structure) : "memory");
}

static __always_inline __u32 ip_header_size(bool ipv6)
{
	return ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

static __always_inline __u32 tunnel_size(bool ipv6)
{
	return ip_header_size(ipv6) + sizeof(struct udphdr) + 8 + ETH_HLEN;
}

// Takes whole TCP and UDP packets that have no IP options and no trailing bytes.
static __always_inline bool read_packet(struct __sk_buff *skb, __u32 offset, __be16 type, struct packet *packet)
{
	__u32 length, traffic_class;
	struct tuple *tuple = &packet->tuple;
	keep_whole(packet);
	if (type == bpf_htons(ETH_P_IP)) {
		struct iphdr ip;
		if (!load(skb, offset, &ip, sizeof(ip)) || ip.version != 4 || ip.ihl != 5 ||
		    ip.frag_off & bpf_htons(IP_FRAGMENT))
			return false;
		*tuple = (struct tuple){ mapped(ip.saddr), mapped(ip.daddr), .protocol = ip.protocol, .hops = ip.ttl };
		length = bpf_ntohs(ip.tot_len), traffic_class = ip.tos;
	} else {
		struct ipv6_header ip;
		if (type != bpf_htons(ETH_P_IPV6) || !load(skb, offset, &ip, sizeof(ip)) || bpf_ntohl(ip.first) >> 28 != 6)
			return false;
		*tuple = (struct tuple){ ip.source, ip.destination, .protocol = ip.protocol, .ipv6 = true, .hops = ip.hops };
		length = bpf_ntohs(ip.length) + sizeof(ip), traffic_class = bpf_ntohl(ip.first) >> 20 & 0xff;
	}
	tuple->dscp = traffic_class >> 2;
	packet->ecn = traffic_class & ECN_BITS;
	packet->offset = offset;

	__u32 start[4] = {}, transport = offset + ip_header_size(tuple->ipv6);
	bool is_read = tuple->protocol == IPPROTO_TCP ? load(skb, transport, start, sizeof(start)) :
		       tuple->protocol == IPPROTO_UDP && load(skb, transport, start, sizeof(struct udphdr));
	*(word_alias *)tuple->ports = start[0];
	__builtin_memcpy(packet->words, &start[1], sizeof(packet->words));
	return is_read && offset + length == skb->len;
}

// If the packet is the tunnel's, replaces it with the one that it carries.
static __always_inline bool read_inner(struct __sk_buff *skb, struct packet *packet, __be16 port, __be32 vni)
{
	struct {
		__be32 flags;
		__be32 vni;
		__u8 addresses[2 * ETH_ALEN];
		__be16 type;
	} vxlan;
	return packet->tuple.protocol == IPPROTO_UDP && packet->tuple.ports[1] == port &&
	       load(skb, ETH_HLEN + ip_header_size(packet->tuple.ipv6) + sizeof(struct udphdr), &vxlan, sizeof(vxlan)) &&
	       vxlan.flags == bpf_htonl(VXLAN_HAS_VNI) && vxlan.vni == vni &&
	       read_packet(skb, ETH_HLEN + tunnel_size(packet->tuple.ipv6), vxlan.type, packet);
}

// A datagram counts as a segment in the middle of a connection.
static __always_inline __u8 tcp_flags(struct packet *packet)
{
	return packet->tuple.protocol == IPPROTO_TCP ? packet->tcp.flags & (TCP_FIN | TCP_SYN | TCP_RST | TCP_ACK) : TCP_ACK;
}

static __always_inline struct tuple reversed(struct tuple *tuple)
{
	return (struct tuple){ tuple->destination, tuple->source, { tuple->ports[1], tuple->ports[0] }, tuple->protocol,
			       tuple->ipv6 };
}

static __always_inline __u32 transport_header_size(struct packet *packet)
{
	return packet->tuple.protocol == IPPROTO_TCP ? (packet->tcp.length >> 4) * 4 : sizeof(struct udphdr);
}

// The length on the wire: of the packet, or of each one that it will be cut into.
static __always_inline __u32 segment_length(struct __sk_buff *skb, struct packet *packet)
{
	__u32 transport = transport_header_size(packet);
	return skb->gso_size ? ip_header_size(packet->tuple.ipv6) + transport + skb->gso_size : skb->len - packet->offset;
}
