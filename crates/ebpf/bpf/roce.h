// Readies a RoCE packet for a pod's fq_codel queue. A queue pair that hears nothing for its timeout sends its whole
// window again, behind the first copy, and Soft-RoCE does not always survive that. So RoCE must lose nothing, and
// acknowledgements must keep coming however long the queue is.
#pragma once

#include <linux/udp.h>

#include "segment.h"

#define ROCE_PORT 4791
#define ECT_0 2

// The base transport header of the InfiniBand specification.
struct bth {
	__u8 opcode;
	__u8 flags;
	__be16 partition;
	__be32 queue_pair;
	__be32 sequence;
};

#define BTH_ACK_REQUEST 0x80000000
#define BTH_PSN 0x00ffffff

// Opcodes of a reliable connection.
#define SEND_FIRST 0x00
#define SEND_MIDDLE 0x01
#define WRITE_FIRST 0x06
#define WRITE_MIDDLE 0x07
#define FIRST_RESPONSE 0x0d
#define LAST_RESPONSE 0x12

// The header that only a write's first packet has.
#define RETH 16

// A CRC is linear, so what one bit does to it depends only on how much follows. All but a message's last packet
// carry a whole path MTU.
static __always_inline __u32 icrc_of_ack_request(__u32 after_bth)
{
	switch (after_bth) {
	case 256: return 0x0a072867;
	case 512: return 0x754c8dc6;
	case 1024: return 0x892afcc5;
	case 2048: return 0x3b5c92bd;
	case 4096: return 0x634d714c;
	case RETH + 256: return 0xdc664b0d;
	case RETH + 512: return 0x5f0c5916;
	case RETH + 1024: return 0x3d58c857;
	case RETH + 2048: return 0xeb823c17;
	case RETH + 4096: return 0x7381154c;
	default: return 0;
	}
}

// Soft-RoCE itself asks only at a message's end, and after every 65 packets.
static __always_inline void request_ack(struct __sk_buff *skb, __u32 offset, struct bth *bth)
{
	__u32 icrc, end = skb->len - sizeof(icrc), change = icrc_of_ack_request(end - offset - sizeof(*bth));
	if (!change || bth->sequence & bpf_htonl(BTH_ACK_REQUEST) || bpf_skb_load_bytes(skb, end, &icrc, sizeof(icrc)))
		return;
	icrc ^= change;
	bth->sequence |= bpf_htonl(BTH_ACK_REQUEST);
	// The last bytes first: if they can be written, so can the header.
	if (!bpf_skb_store_bytes(skb, end, &icrc, sizeof(icrc), BPF_F_RECOMPUTE_CSUM))
		bpf_skb_store_bytes(skb, offset, bth, sizeof(*bth), BPF_F_RECOMPUTE_CSUM);
}

// Returns whether the packet is RoCE. No spacing means that the pod has no device.
static __always_inline bool ready_roce(struct __sk_buff *skb, __u32 ack_spacing)
{
	struct headers headers;
	struct {
		struct udphdr udp;
		struct bth bth;
	} start;
	if (!ack_spacing || !read_headers(skb, ETH_HLEN, &headers) || headers.protocol != IPPROTO_UDP ||
	    headers.ports[1] != bpf_htons(ROCE_PORT) || bpf_skb_load_bytes(skb, headers.offset, &start, sizeof(start)) ||
	    start.udp.check)
		return false;

	// CoDel then marks where it would drop.
	int shift = headers.ipv6 ? 4 : 0;
	set_bits(skb, 0, 3 << shift, ECT_0 << shift);

	__u8 opcode = start.bth.opcode;
	// Responses are a flow of their own, so that they do not wait behind the same queue pair's requests.
	if (opcode >= FIRST_RESPONSE && opcode <= LAST_RESPONSE)
		bpf_set_hash(skb, bpf_get_hash_recalc(skb) + (1 << 30));
	else if ((opcode == SEND_FIRST || opcode == SEND_MIDDLE || opcode == WRITE_FIRST || opcode == WRITE_MIDDLE) &&
		 (bpf_ntohl(start.bth.sequence) & BTH_PSN) % ack_spacing == 0)
		request_ack(skb, headers.offset + sizeof(start.udp), &start.bth);
	return true;
}
