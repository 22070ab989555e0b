// Copies one pod's lane segments to the router, each with the addresses that the pod is shown. src/capture.rs mirrors it.

#include <linux/if_ether.h>

#include "maps.h"

// A ring's records must have a size that the verifier knows. Each is for a header, and a power of two of payload.
#define ROOM(power) ((1 << (power)) + 64)

// The TCP segment follows it.
struct captured {
	__u64 time;
	struct address local;
	struct address peer;
	__u16 local_port;
	__u16 peer_port;
	__u32 length;
	__u64 is_sent;
};

struct capture {
	__u64 sandbox;
	__u64 dropped;
};

MAP(capture, ARRAY, 0, 1, __u32, struct capture);

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 8 << 20);
} segments SEC(".maps");

// Until its handshake is over, a server's connection has no tag but its companion's.
static __always_inline bool name_client(struct __sk_buff *skb, bool is_ipv6, __u32 start, struct captured *header)
{
	struct handshake_key key = {};
	__be16 ports[2];
	__u32 ipv4 = 0;
	if (bpf_skb_load_bytes(skb, start, ports, sizeof(ports)) ||
	    (is_ipv6 ? bpf_skb_load_bytes(skb, header->is_sent ? 24 : 8, &key.client_node, sizeof(key.client_node)) :
		       bpf_skb_load_bytes(skb, header->is_sent ? 16 : 12, &ipv4, sizeof(ipv4))))
		return false;
	if (!is_ipv6)
		key.client_node = mapped(ipv4);
	key.client_port = bpf_ntohs(header->is_sent ? ports[1] : ports[0]);
	key.lane_port = bpf_ntohs(header->is_sent ? ports[0] : ports[1]);
	struct handshake *handshake = bpf_map_lookup_elem(&handshakes, &key);
	if (handshake)
		header->local = handshake->server, header->peer = handshake->client, header->peer_port = handshake->shown_port;
	return handshake;
}

static __always_inline bool copy(struct __sk_buff *skb, __u32 start, struct captured *header, const __u32 room)
{
	__u64 last = header->length - 1;
	barrier_var(last);
	struct captured *record = last < room ? bpf_ringbuf_reserve(&segments, sizeof(*record) + room, 0) : NULL;
	if (!record)
		return false;
	*record = *header;
	if (bpf_skb_load_bytes(skb, start, record + 1, last + 1))
		bpf_ringbuf_discard(record, BPF_RB_NO_WAKEUP);
	else
		bpf_ringbuf_submit(record, BPF_RB_NO_WAKEUP);
	return true;
}

static __always_inline int take(struct __sk_buff *skb, const bool is_sent)
{
	struct capture *wanted = only_entry(&capture);
	struct bpf_sock *sk = skb->sk;
	sk = sk ? bpf_sk_fullsock(sk) : NULL;
	struct tag *tag = sk ? tag_of(sk) : NULL;
	__u8 version;
	if (!wanted || !tag || tag->sandbox != wanted->sandbox || bpf_skb_load_bytes(skb, 0, &version, 1))
		return ALLOW;
	// Nodes send lane packets with no IP options or extension headers.
	bool is_ipv6 = version >> 4 == 6;
	__u32 start = is_ipv6 ? 40 : 20, length = skb->len - start;
	struct captured header = { bpf_ktime_get_ns(), tag->local, tag->peer, tag->local_port, tag->peer_port, length, is_sent };
	if (tag->role == ROLE_COMPANION && !name_client(skb, is_ipv6, start, &header))
		return ALLOW;
	// Loopback and BIG TCP carry segments of up to 512 KiB.
#pragma unroll
	for (int power = 6; power <= 19; power++)
		if (length <= ROOM(power)) {
			if (copy(skb, start, &header, ROOM(power)))
				return ALLOW;
			break;
		}
	__sync_fetch_and_add(&wanted->dropped, 1);
	return ALLOW;
}

SEC("cgroup_skb/egress")
int capture_sent(struct __sk_buff *skb)
{
	return take(skb, true);
}

SEC("cgroup_skb/ingress")
int capture_arrived(struct __sk_buff *skb)
{
	return take(skb, false);
}

char LICENSE[] SEC("license") = "GPL";
