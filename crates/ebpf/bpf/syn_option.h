// The TCP option on a lane SYN: an experimental option (RFC 6994) that nodes of any version exchange.
#pragma once

#include "maps.h"

#define SYN_OPTION_KIND 254
#define SYN_OPTION_EXPERIMENT 0x686c
#define SYN_OPTION_VERSION 1

#define TCP_FLAG_SYN_BIT 0x02
#define TCP_FLAG_RST_BIT 0x04
#define TCP_FLAG_ACK_BIT 0x10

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
