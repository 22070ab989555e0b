// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The failsafe: two filters on every pod's veth, which let the pod's packets through only while hostlane's
// nftables table is there to judge them. base.nft has the rules that they rely on.

#include <linux/bpf.h>
#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_helpers.h>

// The upper half of the priority that the table gives a packet, and of the shaper's classes, whose
// packets come by twice. A packet loses its priority when it leaves a pod, so no pod can forge this.
#define JUDGED 0x686c

// Linux neither forwards a link-layer broadcast nor gives it to TCP. The table makes it unicast again.
// A mark would need a routing rule to drop it, which slows every route lookup on the node.
SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	bpf_skb_change_type(skb, PACKET_BROADCAST);
	return TC_ACT_UNSPEC;
}

SEC("tc")
int to_pod(struct __sk_buff *skb)
{
	return skb->priority >> 16 == JUDGED ? TC_ACT_UNSPEC : TC_ACT_SHOT;
}

char LICENSE[] SEC("license") = "GPL";
