// Keeps the flow table for the overlay, from the node's end of each pod's link.
// What the shortcut delivers past that end, it counts by itself.

#include <linux/pkt_cls.h>

#include "flows/table.h"

// The shaper's classes, whose packets come by a second time. See failsafe.bpf.c.
#define IS_SHAPED(priority) ((priority) >> 16 == 0x686c && (priority) != 0x686c0001)

static __always_inline void follow_tcp(struct flow *flow, struct packet *packet, enum side side, __u64 owner)
{
	__u8 flags = tcp_flags(packet);
	if (flags & TCP_SYN) {
		// The same ports again, before the router has seen the end. The two connections make one record.
		if (flow->ended && flags == TCP_SYN) {
			flow->ended = flow->has_finished[SENT] = flow->has_finished[RECEIVED] = 0;
			count_loss(owner, true, side, 0);
		}
		flow->next_sequence[side] = bpf_ntohl(packet->tcp.numbers[0]) + 1;
		return;
	}
	if (!flow->is_established && !(flags & TCP_RST))
		flow->is_established = true;
	if (flags & TCP_FIN)
		flow->has_finished[side] = true;
	if (!flow->ended && (flags & TCP_RST || (flow->has_finished[SENT] && flow->has_finished[RECEIVED])))
		flow->ended = bpf_ktime_get_ns();
}

static __always_inline int record(struct __sk_buff *skb, enum side side)
{
	struct packet packet;
	struct flow_key key;
	if (IS_SHAPED(skb->priority))
		return TC_ACT_UNSPEC;
	if (!read_packet(skb, ETH_HLEN, skb->protocol, &packet)) {
		count_loss(skb->ifindex, false, side, skb->len - ETH_HLEN);
		return TC_ACT_UNSPEC;
	}
	name_flow(&key, skb->ifindex, &packet.tuple, side);
	__u32 payload = payload_of(&packet, skb->len - ETH_HLEN);
	bool is_tcp = packet.tuple.protocol == IPPROTO_TCP, opens = !is_tcp || tcp_flags(&packet) == TCP_SYN;

	struct flow *flow = bpf_map_lookup_elem(&flows, &key);
	if (!flow && (opens || payload)) {
		if (may_add_flow(key.owner)) {
			struct flow first = {
				.began = opens ? bpf_ktime_get_ns() : 0,
				.is_server = opens ? side == RECEIVED : key.local_port < key.peer_port,
				.is_established = !is_tcp,
			};
			flow = add_flow(&key, &first);
		}
		if (!flow)
			count_loss(key.owner, opens, side, payload);
	}
	if (flow && payload)
		count_payload(flow, &packet, side, payload);
	if (flow && is_tcp)
		follow_tcp(flow, &packet, side, key.owner);
	return TC_ACT_UNSPEC;
}

SEC("tc")
int record_sent(struct __sk_buff *skb)
{
	return record(skb, SENT);
}

SEC("tc")
int record_received(struct __sk_buff *skb)
{
	return record(skb, RECEIVED);
}

char LICENSE[] SEC("license") = "GPL";
