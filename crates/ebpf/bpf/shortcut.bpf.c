// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The shortcut: a cache of what the node does to the overlay's packets. It decides nothing by itself.
//
// A packet that misses the cache gets a nonce where it enters the node, and takes the slow path. If it comes out
// again, every rule and route has accepted it, and how it left is recorded. For the next half second, its flow's
// packets are sent the same way at once.

#include "flows/table.h"
#include "shortcut/cache.h"
#include "shortcut/conntrack.h"
#include "shortcut/link.h"
#include "shortcut/replay.h"

// In milliseconds, as for a reset that conntrack believes.
#define TIMEOUT_AFTER_RESET 10000
#define LONGEST_PACKET 65400
#define DNS_PORT bpf_htons(53)
#define SLOW_PATH TC_ACT_UNSPEC

// By a pod's link. src/shortcut.rs mirrors it.
struct usage {
	__u64 sent;
	__u64 received;
};

MAP(usages, HASH, BPF_F_NO_PREALLOC, 4096, __u32, struct usage);

// Whether the packet is one that `replay` can handle.
static __always_inline bool is_ordinary(struct __sk_buff *skb, struct packet *packet, bool is_tunnelled)
{
	// The outer checksum is neither checked nor always made. And a batch of datagrams would stay marked as the
	// tunnel's, and be cut up as such.
	if (packet->tuple.protocol == IPPROTO_UDP && (!packet->udp.checksum || (is_tunnelled && skb->gso_size)))
		return false;
	return packet->ecn != ECN_BITS && skb->len <= LONGEST_PACKET;
}

static __always_inline void count(struct entry *entry, __u32 from, struct outcome *outcome, __u32 bytes)
{
	__sync_fetch_and_add(&entry->bytes, bytes);
	struct usage *usage;
	if (from && (usage = bpf_map_lookup_elem(&usages, &from)))
		__sync_fetch_and_add(&usage->sent, bytes);
	if (!outcome->tunnel_size && (usage = bpf_map_lookup_elem(&usages, &outcome->link)))
		__sync_fetch_and_add(&usage->received, bytes);
}

// Tells the flow table which flows take the shortcut, and of the packets that will not pass its filter.
static __always_inline void record(bool is_first, __u32 from, struct packet *packet, struct outcome *outcome, __u32 bytes)
{
	__u32 payload = outcome->skips_link ? payload_of(packet, bytes) : 0;
	struct flow_key key;
	struct flow *flow;
	if (is_first && from) {
		name_flow(&key, from, &packet->tuple, SENT);
		if ((flow = bpf_map_lookup_elem(&flows, &key)))
			flow->took_shortcut = true;
	}
	if (outcome->tunnel_size || !(is_first || payload))
		return;
	name_flow(&key, outcome->link, &outcome->tuple, RECEIVED);
	if (!(flow = bpf_map_lookup_elem(&flows, &key)))
		return count_loss(key.owner, false, RECEIVED, payload);
	flow->took_shortcut = true;
	if (payload)
		count_payload(flow, packet, RECEIVED, payload);
}

static __always_inline int enter(struct __sk_buff *skb, struct packet *packet, struct origin *origin, bool may_hit,
				 struct settings *settings)
{
	struct tuple *tuple = &packet->tuple;
	// Resolvers take a new port for each query, which would pay for an entry and never use it.
	if (tuple->protocol == IPPROTO_UDP && (tuple->ports[0] == DNS_PORT || tuple->ports[1] == DNS_PORT))
		return SLOW_PATH;
	__u64 now = bpf_ktime_get_coarse_ns(), generation = settings->generation;
	struct entry *entry = entry_of(tuple, settings, now);
	if (!entry)
		return SLOW_PATH;
	__u32 length = segment_length(skb, packet), is_batch = skb->gso_size, flags = tcp_flags(packet);
	bool is_tcp = tuple->protocol == IPPROTO_TCP, hits = false;
	__u16 tag = is_tcp && (flags == TCP_ACK || flags & TCP_RST) ? NO_ENTRY : 0;
	struct outcome outcome;
	keep_whole(&outcome), keep_whole(origin);

	bpf_spin_lock(&entry->lock);
	bool is_own = same_flow(&entry->tuple, tuple) && same_origin(&entry->origin, origin);
	bool is_recent = is_in_use(entry, now);
	bool goes_on = is_own && !entry->is_closed && flags == TCP_ACK;
	if (flags != TCP_ACK && flags != (TCP_SYN | TCP_ACK)) {
		entry->is_closed |= is_own;
	} else if (goes_on && now < entry->began + LIFETIME && entry->generation == generation && entry->tuple.hops == tuple->hops &&
		   entry->tuple.dscp == tuple->dscp) {
		// After a packet on the slow path, the next ones follow it until one has come out, to keep their order.
		// Over IPv6, each packet of a batch would need a checksum of its own.
		entry->is_proven &= may_hit && length <= entry->longest &&
				    !(is_batch && entry->outcome.tunnel_size == tunnel_size(true));
		hits = entry->is_proven, tag = entry->nonce, outcome = entry->outcome;
	} else if (is_own || !is_recent || !entry->bytes) {
		renew(entry, tuple, origin, goes_on);
		entry->generation = generation, entry->began = now;
		// A lone datagram is not worth recording.
		tag = is_tcp || (is_own && is_recent) ? entry->nonce : 0;
	}
	bpf_spin_unlock(&entry->lock);

	__u32 bytes = skb->len - packet->offset;
	if (hits && resize(skb, packet, &outcome)) {
		__u32 from = packet->offset == ETH_HLEN ? origin->link : 0;
		record(!entry->bytes, from, packet, &outcome, bytes);
		count(entry, from, &outcome, bytes);
		return replay(skb, packet, &outcome);
	}
	// What IPsec has decrypted must not open the way for the same packet in clear.
	struct bpf_xfrm_state ipsec;
	if (tag && bpf_skb_get_xfrm_state(skb, 0, &ipsec, sizeof(ipsec), 0))
		skb->tc_index = tag;
	return SLOW_PATH;
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	struct settings *settings = only_entry(&configuration);
	struct origin origin = { .link = skb->ifindex };
	struct packet packet;
	skb->tc_index = 0;
	if (!settings || skb->vlan_present || !read_packet(skb, ETH_HLEN, skb->protocol, &packet))
		return SLOW_PATH;
	return enter(skb, &packet, &origin, is_ordinary(skb, &packet, false), settings);
}

SEC("tc")
int from_uplink(struct __sk_buff *skb)
{
	struct settings *settings = only_entry(&configuration);
	struct packet packet;
	skb->tc_index = 0;
	// A tagged frame comes by again, on its VLAN's own link.
	if (!settings || skb->vlan_present || skb->pkt_type != PACKET_HOST ||
	    !read_packet(skb, ETH_HLEN, skb->protocol, &packet))
		return SLOW_PATH;
	struct origin origin = { packet.tuple.source, packet.tuple.destination, skb->ifindex };
	__u8 outer_ecn = packet.ecn;
	if (!read_inner(skb, &packet, settings->port, settings->vni))
		return SLOW_PATH;
	// The tunnel passes a mark of congestion on to the packet.
	bool is_marked = outer_ecn && outer_ecn != packet.ecn;
	return enter(skb, &packet, &origin, !is_marked && is_ordinary(skb, &packet, true), settings);
}

// Conntrack's timeout is put right only after packets that come out here. So a TCP connection takes the shortcut
// only if those of its other direction do too, which a bandwidth limit or another program's filter can prevent.
static __always_inline bool is_watched_both_ways(struct tuple *leaving, struct settings *settings)
{
	if (leaving->protocol != IPPROTO_TCP)
		return true;
	struct tuple answer = reversed(leaving);
	struct entry *entry = entry_of(&answer, settings, 0);
	return entry && entry->has_left && same_flow(&entry->tuple, &answer);
}

// A tagged packet has come out of the slow path.
static __always_inline void leave(struct __sk_buff *skb, __u16 tag, struct packet *packet, struct settings *settings)
{
	struct outcome outcome = { packet->tuple, {}, skb->ifindex, skb->priority, skb->mark, packet->offset - ETH_HLEN };
	outcome.skips_link = !outcome.tunnel_size && may_skip_link(skb);
	struct tuple tuple = packet->tuple;
	__u32 length = segment_length(skb, packet);
	void *frame = &outcome.wrapping.link;
	if (outcome.tunnel_size == tunnel_size(false) ? bpf_skb_load_bytes(skb, 0, frame, ETH_HLEN + tunnel_size(false)) :
	    outcome.tunnel_size			      ? bpf_skb_load_bytes(skb, 0, frame, ETH_HLEN + tunnel_size(true)) :
							bpf_skb_load_bytes(skb, 0, frame, ETH_HLEN))
		return;
	__u32 timeout = tcp_flags(packet) & TCP_RST ? TIMEOUT_AFTER_RESET : settings->tcp_timeout;
	enum stage stage = undo_translation(skb, &tuple, timeout);
	struct entry *entry = stage == UNTRACKED ? NULL : entry_of(&tuple, settings, 0);
	if (!entry)
		return;
	bool may_prove = stage == ESTABLISHED && is_watched_both_ways(&packet->tuple, settings);
	bpf_spin_lock(&entry->lock);
	// What passes from one node to another through this one has no shortcut.
	bool is_passing = outcome.tunnel_size && (entry->origin.source.word[2] | entry->origin.source.word[0]);
	if (entry->nonce == tag && same_flow(&entry->tuple, &tuple) && !is_passing) {
		entry->outcome = outcome, entry->has_left = true, entry->is_proven = may_prove;
		entry->longest = length > entry->longest ? length : entry->longest;
	}
	bpf_spin_unlock(&entry->lock);
}

static __always_inline __u16 take_tag(struct __sk_buff *skb)
{
	__u16 tag = skb->tc_index;
	skb->tc_index = 0;
	return tag;
}

SEC("tc")
int to_pod(struct __sk_buff *skb)
{
	__u16 tag = take_tag(skb);
	struct settings *settings = tag ? only_entry(&configuration) : NULL;
	struct packet packet;
	if (settings && read_packet(skb, ETH_HLEN, skb->protocol, &packet))
		leave(skb, tag, &packet, settings);
	return TC_ACT_UNSPEC;
}

SEC("tc")
int to_uplink(struct __sk_buff *skb)
{
	__u16 tag = take_tag(skb);
	struct settings *settings = tag ? only_entry(&configuration) : NULL;
	struct packet packet;
	// A pod can send what looks like the tunnel's packet, but only the tunnel's own come from no link.
	if (settings && !skb->ingress_ifindex && !skb->vlan_present && read_packet(skb, ETH_HLEN, skb->protocol, &packet) &&
	    read_inner(skb, &packet, settings->port, settings->vni))
		leave(skb, tag, &packet, settings);
	return TC_ACT_UNSPEC;
}

char LICENSE[] SEC("license") = "GPL";
