// The server's side: a companion completes a handshake only for a SYN with a ticket for its lane port.
//
// `pick_slot` judges the SYN, since it alone can answer with a reset. It hangs on the socket, which the pod
// holds, so `admit`, which hangs on the cgroup, lets nothing through that `pick_slot` did not record.
#pragma once

#include <linux/errno.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "maps.h"
#include "syn_option.h"

#define MAX_SLOTS 256

static __always_inline bool read_source(void *ctx, __be16 ether_type, struct address *source)
{
	if (ether_type == bpf_htons(ETH_P_IPV6))
		return !bpf_skb_load_bytes_relative(ctx, __builtin_offsetof(struct ipv6hdr, saddr), source,
						    sizeof(*source), BPF_HDR_START_NET);
	*source = mapped(0);
	return !bpf_skb_load_bytes_relative(ctx, __builtin_offsetof(struct iphdr, saddr), &source->word[3],
					    sizeof(__u32), BPF_HDR_START_NET);
}

static __always_inline bool record_syn(struct sk_reuseport_md *ctx, struct tcp_start *tcp,
				       struct handshake_key *key, __u64 port_id)
{
	struct syn_option option;
	if (!find_option(ctx, 0, tcp, &option))
		return false;
	struct handshake handshake = {
		.ticket = bpf_be64_to_cpu(option.ticket),
		.shown_port = bpf_ntohs(option.shown_port),
	};
	struct ticket *ticket = bpf_map_lookup_elem(&tickets, &handshake.ticket);
	if (!ticket || ticket->port_id != port_id || !same_address(&ticket->client_node, &key->client_node))
		return false;
	handshake.client = ticket->client;
	handshake.server = ticket->server;
	return !bpf_map_update_elem(&handshakes, key, &handshake, BPF_ANY);
}

static __always_inline bool is_admitted(struct handshake_key *key, __u64 port_id)
{
	struct handshake *handshake = bpf_map_lookup_elem(&handshakes, key);
	if (!handshake)
		return false;
	struct ticket *ticket = bpf_map_lookup_elem(&tickets, &handshake->ticket);
	return ticket && ticket->port_id == port_id;
}

// Chooses a companion whose listener in the pod is still open. With none, the port is closed, at once and
// without the router: SK_DROP here makes the kernel answer as if nothing listened.
SEC("sk_reuseport")
int pick_slot(struct sk_reuseport_md *ctx)
{
	struct tcp_start tcp;
	struct handshake_key key = {};
	if (bpf_skb_load_bytes(ctx, 0, &tcp, sizeof(tcp)) || !read_source(ctx, ctx->eth_protocol, &key.client_node))
		return SK_DROP;
	key.client_port = bpf_ntohs(tcp.source);
	key.lane_port = bpf_ntohs(tcp.destination);

	__u32 lane_port = key.lane_port;
	struct lane_port *port = bpf_map_lookup_elem(&lane_ports, &lane_port);
	if (!port)
		return SK_DROP;
	if (!(opens_connection(tcp.flags) ? record_syn(ctx, &tcp, &key, port->id) : is_admitted(&key, port->id)))
		return SK_DROP;

	__u32 first = ctx->hash >> 1;
	for (__u32 i = 0; i < MAX_SLOTS && i < port->slots; i++) {
		__u32 slot = lane_port << 16 | (first + i) % port->slots;
		// The pod's listener can never be selected from here, but how that fails tells whether it lives.
		if (bpf_sk_select_reuseport(ctx, &listeners, &slot, 0) != -ENOENT &&
		    !bpf_sk_select_reuseport(ctx, &companions, &slot, 0))
			return SK_PASS;
	}

	// Any companion will do for a listener that has none: the keeper rings its doorbell.
	__u64 *deadline = bpf_map_lookup_elem(&unlisted, &port->sandbox);
	if (!deadline || *deadline < bpf_ktime_get_coarse_ns())
		return SK_DROP;
	for (__u32 i = 0; i < MAX_SLOTS && i < port->slots; i++) {
		__u32 slot = lane_port << 16 | i;
		if (!bpf_sk_select_reuseport(ctx, &companions, &slot, 0))
			return SK_PASS;
	}
	return SK_DROP;
}

SEC("cgroup_skb/ingress")
int admit(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;
	if (!sk || sk->state != BPF_TCP_LISTEN)
		return ALLOW;
	sk = bpf_sk_fullsock(sk);
	struct tag *tag = sk ? tag_of(sk) : NULL;
	if (!tag || tag->role != ROLE_COMPANION)
		return 0;

	// Nodes send lane packets with no IP options or extension headers.
	__u8 start[8];
	if (bpf_skb_load_bytes(skb, 0, start, sizeof(start)))
		return 0;
	bool ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6);
	if (ipv6 ? start[__builtin_offsetof(struct ipv6hdr, nexthdr)] != IPPROTO_TCP : start[0] != 0x45)
		return 0;

	struct tcp_start tcp;
	struct handshake_key key = {};
	if (bpf_skb_load_bytes(skb, ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr), &tcp, sizeof(tcp)) ||
	    !read_source(skb, skb->protocol, &key.client_node))
		return 0;
	key.client_port = bpf_ntohs(tcp.source);
	key.lane_port = bpf_ntohs(tcp.destination);
	return (tcp.flags & TCP_FLAG_RST_BIT) || is_admitted(&key, tag->port_id);
}
