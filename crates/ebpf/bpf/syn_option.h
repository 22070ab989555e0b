// The TCP option on a lane SYN: an experimental option (RFC 6994) that nodes of any version exchange.
#pragma once

#include "maps.h"

#define SYN_OPTION_KIND 254
#define SYN_OPTION_EXPERIMENT 0x686c
#define SYN_OPTION_VERSION 1

#define MAX_OPTIONS 16
#define OPTION_END 0
#define OPTION_NOP 1

#define TCP_FLAG_SYN_BIT 0x02
#define TCP_FLAG_RST_BIT 0x04
#define TCP_FLAG_ACK_BIT 0x10

struct tcp_start {
	__be16 source;
	__be16 destination;
	__be32 sequence[2];
	__u8 length;
	__u8 flags;
	__be16 rest[3];
} __attribute__((aligned(4)));

struct syn_option {
	__u8 kind;
	__u8 length;
	__be16 experiment;
	__u8 version;
	__u8 reserved;
	__be16 shown_port;
	__be64 ticket;
};

static __always_inline bool opens_connection(__u32 tcp_flags)
{
	return (tcp_flags & (TCP_FLAG_SYN_BIT | TCP_FLAG_ACK_BIT)) == TCP_FLAG_SYN_BIT;
}

// `tcp` lies at `start` in the packet.
static __always_inline bool find_option(void *packet, __u32 start, struct tcp_start *tcp, struct syn_option *option)
{
	__u32 offset = start + sizeof(*tcp), end = start + (tcp->length >> 4) * 4;
	for (int i = 0; i < MAX_OPTIONS && offset + sizeof(*option) <= end; i++) {
		if (bpf_skb_load_bytes(packet, offset, option, sizeof(*option)) || option->kind == OPTION_END)
			return false;
		if (option->kind == SYN_OPTION_KIND && option->length == sizeof(*option) &&
		    option->experiment == bpf_htons(SYN_OPTION_EXPERIMENT))
			return option->version == SYN_OPTION_VERSION;
		offset += option->kind == OPTION_NOP ? 1 : option->length;
	}
	return false;
}
