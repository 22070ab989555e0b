// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Joins a veth to the WireGuard device, whose packets have no Ethernet header. The boundary, the shaper and the
// shortcut then treat the veth's other end as any uplink. Without these filters, it leads nowhere.

#include <linux/if_ether.h>
#include <linux/pkt_cls.h>

#include "common.h"

// src/wireguard.rs mirrors this.
struct links {
	__u32 wireguard;
	__u32 ethernet;
};

MAP(links, ARRAY, 0, 1, __u32, struct links);

// The kernel takes the header off.
SEC("tc")
int to_wireguard(struct __sk_buff *skb)
{
	struct links *to = only_entry(&links);
	return to ? bpf_redirect(to->wireguard, 0) : TC_ACT_SHOT;
}

SEC("tc")
int from_wireguard(struct __sk_buff *skb)
{
	struct links *to = only_entry(&links);
	// As ETHERNET_MAC in the router's network/encryption.rs.
	struct ethhdr header = { { 2, 0x68, 0x6c, 0, 0, 2 }, { 2, 0x68, 0x6c, 0, 0, 3 }, skb->protocol };
	if (!to || bpf_skb_change_head(skb, sizeof(header), 0) || bpf_skb_store_bytes(skb, 0, &header, sizeof(header), 0))
		return TC_ACT_SHOT;
	return bpf_redirect(to->ethernet, BPF_F_INGRESS);
}

char LICENSE[] SEC("license") = "GPL";
