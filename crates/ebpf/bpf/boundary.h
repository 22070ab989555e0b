// The boundary of the lane's namespace: `way_in` hangs on the node's uplinks, and `way_out` on the node's end of
// the namespace's only link. Whatever a pod has done to its socket, it has no effect past these two.
#pragma once

#include <linux/pkt_cls.h>

#include "admit.h"
#include "dial.h"
#include "segment.h"

#define NODES_OWN TC_ACT_UNSPEC
#define ICMP_HEADER 8
#define ICMP_CHECKSUM 2

// A frame gets the link's own address at both ends, so that it shows none of the node's network.
static __always_inline bool address_to_link(struct __sk_buff *skb)
{
	// As hostlane_model::wiring::LANE_MAC.
	__u8 addresses[2][ETH_ALEN] = { { 2, 0x68, 0x6c, 0, 0, 1 }, { 2, 0x68, 0x6c, 0, 0, 1 } };
	return !bpf_skb_store_bytes(skb, 0, addresses, sizeof(addresses), 0);
}

static __always_inline int send_in(struct __sk_buff *skb, struct namespace *lane)
{
	__u32 *is_shaped = only_entry(&shaped);
	if (!address_to_link(skb))
		return TC_ACT_SHOT;
	// The longer way passes the shaper's filter on the link.
	return is_shaped && *is_shaped ? bpf_redirect(lane->link, 0) : bpf_redirect_peer(lane->link, 0);
}

static __always_inline int send_out(struct peer *peer)
{
	struct bpf_redir_neigh next = { .nh_family = AF_INET6 };
	__builtin_memcpy(next.ipv6_nh, &peer->next_hop, sizeof(peer->next_hop));
	if (is_mapped(&peer->next_hop)) {
		next.nh_family = AF_INET;
		next.ipv4_nh = peer->next_hop.word[3];
	}
	return bpf_redirect_neigh(peer->uplink, &next, sizeof(next), 0);
}

static __always_inline bool is_between_nodes(struct address *own, struct address *other, struct peer **found)
{
	*found = bpf_map_lookup_elem(&peers, other);
	return *found && same_address(&(*found)->own_node, own);
}

static __always_inline bool encrypts_to(struct peer *peer, struct namespace *lane)
{
	return lane && peer->uplink == lane->encrypted_link;
}

// Whether it is a SYN with the lane's option, which also teaches the boundary its port.
static __always_inline bool opens_lane(struct __sk_buff *skb, struct headers *headers, struct tcp_start *tcp)
{
	struct syn_option option;
	struct port_set *ports = only_entry(&ports_in_use);
	if (!ports || !find_option(skb, headers->offset, tcp, &option))
		return false;
	ports->has[tcp->destination] = true;
	return true;
}

static __always_inline bool has_lane_port(struct headers *headers)
{
	struct port_set *ports = only_entry(&ports_in_use);
	return ports && (ports->has[headers->ports[0]] || ports->has[headers->ports[1]]);
}

// Once its link is deleted, the namespace has no claim to new connections.
static __always_inline bool has_link(struct __sk_buff *skb, struct namespace *lane)
{
	__u32 mtu = 0;
	return bpf_check_mtu(skb, lane->link, &mtu, 0, 0) != -ENODEV;
}

// The node's programs may use a lane port too, so a companion counts only for a handshake that it has begun.
static __always_inline bool is_expected(struct __sk_buff *skb, struct headers *headers, struct namespace *lane)
{
	struct bpf_sock *sk = receiver_of(skb, headers, lane->id);
	if (!sk)
		return false;
	bool is_listener = sk->state == BPF_TCP_LISTEN;
	bpf_sk_release(sk);
	if (!is_listener)
		return true;
	struct handshake_key key = { headers->source, bpf_ntohs(headers->ports[0]), bpf_ntohs(headers->ports[1]) };
	return bpf_map_lookup_elem(&handshakes, &key) && has_link(skb, lane);
}

static __always_inline bool is_icmp_error(struct headers *headers)
{
	__u8 type = bpf_ntohs(headers->ports[0]) >> 8;
	const __u8 first_ipv6_query = 128, unreachable = 3, time_exceeded = 11;
	if (headers->ipv6)
		return headers->protocol == IPPROTO_ICMPV6 && type < first_ipv6_query;
	return headers->protocol == IPPROTO_ICMP && (type == unreachable || type == time_exceeded);
}

// An error about a lane packet follows it in. It then seems to come from the peer, so it names no router.
static __always_inline int steer_error(struct __sk_buff *skb, struct headers *error, struct namespace *lane)
{
	struct headers sent;
	struct peer *peer;
	if (!read_headers(skb, error->offset + ICMP_HEADER, &sent) || sent.protocol != IPPROTO_TCP ||
	    !same_address(&sent.source, &error->destination) || !is_between_nodes(&sent.source, &sent.destination, &peer))
		return NODES_OWN;
	struct headers reply = { sent.destination, sent.source, { sent.ports[1], sent.ports[0] }, .ipv6 = sent.ipv6 };
	if (!is_expected(skb, &reply, lane))
		return NODES_OWN;

	struct address *old = &error->source, *new = &reply.source;
	__u32 change = bpf_csum_diff(old->word, sizeof(*old), new->word, sizeof(*new), 0);
	long failed = error->ipv6 ?
		bpf_skb_store_bytes(skb, ETH_HLEN + __builtin_offsetof(struct ipv6hdr, saddr), new, sizeof(*new), 0) ||
			bpf_l4_csum_replace(skb, error->offset + ICMP_CHECKSUM, 0, change, 0) :
		bpf_skb_store_bytes(skb, ETH_HLEN + __builtin_offsetof(struct iphdr, saddr), &new->word[3], sizeof(__u32), 0) ||
			bpf_l3_csum_replace(skb, ETH_HLEN + __builtin_offsetof(struct iphdr, check), 0, change, 0);
	return failed ? TC_ACT_SHOT : send_in(skb, lane);
}

SEC("tc")
int way_in(struct __sk_buff *skb)
{
	struct headers headers;
	struct namespace *lane = only_entry(&namespace);
	// A tagged frame comes by again, on its VLAN's own link.
	if (!lane || skb->vlan_present || !read_headers(skb, ETH_HLEN, &headers))
		return NODES_OWN;
	if (headers.protocol != IPPROTO_TCP)
		return is_icmp_error(&headers) ? steer_error(skb, &headers, lane) : NODES_OWN;

	// The cheapest tests come first, since all of the node's own TCP passes here.
	struct tcp_start tcp;
	struct peer *peer;
	bool was_encrypted = skb->ifindex == lane->encrypted_link;
	if (!load(skb, headers.offset, &tcp, sizeof(tcp)) ||
	    !(opens_connection(tcp.flags) || has_lane_port(&headers) || was_encrypted) ||
	    !is_between_nodes(&headers.destination, &headers.source, &peer))
		return NODES_OWN;
	// The node would answer a stray segment in clear, so the namespace does.
	bool is_ours = opens_connection(tcp.flags) ? opens_lane(skb, &headers, &tcp) && has_link(skb, lane) :
						     was_encrypted || is_expected(skb, &headers, lane);
	if (!is_ours)
		return NODES_OWN;
	return was_encrypted || !encrypts_to(peer, lane) ? send_in(skb, lane) : TC_ACT_SHOT;
}

SEC("tc")
int way_out(struct __sk_buff *skb)
{
	struct headers headers;
	struct tcp_start tcp;
	struct peer *peer;
	if (!read_headers(skb, ETH_HLEN, &headers) || headers.protocol != IPPROTO_TCP ||
	    !is_between_nodes(&headers.source, &headers.destination, &peer) ||
	    !load(skb, headers.offset, &tcp, sizeof(tcp)))
		return TC_ACT_SHOT;
	// Without the option, a SYN would reach the other node's own programs. Nothing that is encrypted does.
	if (!(opens_connection(tcp.flags) ? opens_lane(skb, &headers, &tcp) :
					    has_lane_port(&headers) || encrypts_to(peer, only_entry(&namespace))))
		return TC_ACT_SHOT;

	skb->mark = 0;
	skb->priority = 0;
	if (headers.dscp)
		set_dscp(skb, 0);
	// The way in cannot steer a fragment.
	if (headers.may_fragment)
		set_bits(skb, __builtin_offsetof(struct iphdr, frag_off), IP_DONT_FRAGMENT, IP_DONT_FRAGMENT);
	if (peer->uplink != LOOPBACK)
		return send_out(peer);
	// Within one node, only the shaper sends a packet out. It takes it back from the loopback.
	skb->mark = HAIRPIN;
	return address_to_link(skb) ? bpf_redirect(LOOPBACK, 0) : TC_ACT_SHOT;
}
