// Which socket options a pod may use on a host socket: those that touch only its own connection.
//
// 32-bit system calls skip these hooks, so they are only a first line. The boundary is what holds.
#pragma once

#include <asm/socket.h>
#include <linux/errno.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/net_tstamp.h>
#include <linux/tcp.h>

#include "dial.h"
#include "maps.h"
#include "swap.h"

#define SOL_TLS 282
// Later than some distributions' headers.
#define OPTION_IP_LOCAL_PORT_RANGE 51
#define OPTION_TCP_AO_ADD_KEY 38
#define OPTION_TCP_RTO_MAX_MS 44
#define OPTION_TCP_RTO_MIN_US 45
#define OPTION_TCP_DELACK_MAX_US 46

// Values of `optlen` with which a program hands the call back.
#define KERNEL_SKIPS -1
#define KERNEL_USES_ORIGINAL 0

enum treatment {
	FORBIDDEN = SHADOWS,
	ALLOWED,
	// Succeeds and does nothing: it would matter only before a handshake that is not the pod's to shape.
	IGNORED,
	// Allowed if timestamps come back without the packet, whose frame holds the uplink's addresses.
	TIMESTAMPING,
	// Allowed for TLS. Another protocol could put a socket that has no tag in this one's place.
	UPPER_LAYER,
};

static __always_inline int socket_treatment(int name)
{
	switch (name) {
	case SO_MARK:
		return SHADOW_MARK;
	case SO_REUSEADDR:
		return SHADOW_REUSEADDR;
	case SO_REUSEPORT:
		return SHADOW_REUSEPORT;
	case SO_TIMESTAMPING_OLD:
	case SO_TIMESTAMPING_NEW:
		return TIMESTAMPING;
	// These can only be read, as the kernel will say.
	case SO_TYPE:
	case SO_ERROR:
	case SO_ACCEPTCONN:
	case SO_PROTOCOL:
	case SO_DOMAIN:

	case SO_PRIORITY:
	case SO_BROADCAST:
	case SO_SNDBUF:
	case SO_RCVBUF:
	case SO_BUF_LOCK:
	case SO_KEEPALIVE:
	case SO_OOBINLINE:
	case SO_NO_CHECK:
	case SO_LINGER:
	case SO_BSDCOMPAT:
	case SO_PASSCRED:
	case SO_RCVLOWAT:
	case SO_SNDLOWAT:
	case SO_RCVTIMEO_OLD:
	case SO_RCVTIMEO_NEW:
	case SO_SNDTIMEO_OLD:
	case SO_SNDTIMEO_NEW:
	case SO_TIMESTAMP_OLD:
	case SO_TIMESTAMP_NEW:
	case SO_TIMESTAMPNS_OLD:
	case SO_TIMESTAMPNS_NEW:
	case SO_PEEK_OFF:
	case SO_RXQ_OVFL:
	case SO_SELECT_ERR_QUEUE:
	case SO_MAX_PACING_RATE:
	case SO_INCOMING_CPU:
	case SO_BUSY_POLL:
	case SO_ZEROCOPY:
		return ALLOWED;
	}
	return FORBIDDEN;
}

static __always_inline int tcp_treatment(int name)
{
	switch (name) {
	case TCP_FASTOPEN:
	case TCP_FASTOPEN_KEY:
	case TCP_SAVE_SYN:
		return IGNORED;
	case TCP_ULP:
		return UPPER_LAYER;
	case TCP_NODELAY:
	case TCP_MAXSEG:
	case TCP_CORK:
	case TCP_KEEPIDLE:
	case TCP_KEEPINTVL:
	case TCP_KEEPCNT:
	case TCP_SYNCNT:
	case TCP_LINGER2:
	case TCP_DEFER_ACCEPT:
	case TCP_WINDOW_CLAMP:
	case TCP_QUICKACK:
	case TCP_CONGESTION:
	case TCP_THIN_LINEAR_TIMEOUTS:
	case TCP_THIN_DUPACK:
	case TCP_USER_TIMEOUT:
	case TCP_NOTSENT_LOWAT:
	case TCP_INQ:
	case OPTION_TCP_RTO_MAX_MS:
	case OPTION_TCP_RTO_MIN_US:
	case OPTION_TCP_DELACK_MAX_US:
		return ALLOWED;
	}
	return FORBIDDEN;
}

static __always_inline int ipv4_treatment(int name)
{
	switch (name) {
	case IP_OPTIONS:
	case OPTION_IP_LOCAL_PORT_RANGE:
		return IGNORED;
	case IP_TOS:
	case IP_TTL:
	case IP_MINTTL:
	case IP_MTU_DISCOVER:
	case IP_RECVERR:
	case IP_RECVTOS:
	case IP_RECVTTL:
	case IP_PKTINFO:
	case IP_FREEBIND:
	case IP_BIND_ADDRESS_NO_PORT:
		return ALLOWED;
	}
	return FORBIDDEN;
}

static __always_inline int ipv6_treatment(int name)
{
	switch (name) {
	case IPV6_V6ONLY:
		return SHADOW_V6ONLY;
	case IPV6_TCLASS:
	case IPV6_UNICAST_HOPS:
	case IPV6_MINHOPCOUNT:
	case IPV6_MTU_DISCOVER:
	case IPV6_RECVERR:
	case IPV6_RECVTCLASS:
	case IPV6_RECVHOPLIMIT:
	case IPV6_RECVPKTINFO:
		return ALLOWED;
	}
	return FORBIDDEN;
}

static __always_inline int treatment_of(int level, int name)
{
	switch (level) {
	case SOL_SOCKET:
		return socket_treatment(name);
	case IPPROTO_TCP:
		return tcp_treatment(name);
	case IPPROTO_IP:
		return ipv4_treatment(name);
	case IPPROTO_IPV6:
		return ipv6_treatment(name);
	case SOL_TLS:
		return ALLOWED;
	}
	return FORBIDDEN;
}

#define OPTION(level, name) ((__u64)(level) << 32 | (__u32)(name))

// Before a connection, an unlisted option only sends a socket to the overlay. Afterwards it is too late for that.
static __always_inline int unlisted_treatment(int level, int name)
{
	switch (OPTION(level, name)) {
	// These speak of the pod's links, routes or packets.
	case OPTION(SOL_SOCKET, SO_BINDTODEVICE):
	case OPTION(SOL_SOCKET, SO_BINDTOIFINDEX):
	case OPTION(SOL_SOCKET, SO_DONTROUTE):
	case OPTION(IPPROTO_IP, IP_UNICAST_IF):
	case OPTION(IPPROTO_IPV6, IPV6_UNICAST_IF):
	case OPTION(IPPROTO_IPV6, IPV6_PKTINFO):
	case OPTION(IPPROTO_IPV6, IPV6_2292PKTOPTIONS):
	case OPTION(IPPROTO_IPV6, IPV6_HOPOPTS):
	case OPTION(IPPROTO_IPV6, IPV6_DSTOPTS):
	case OPTION(IPPROTO_IPV6, IPV6_RTHDR):
	case OPTION(IPPROTO_IPV6, IPV6_RTHDRDSTOPTS):
	case OPTION(IPPROTO_IPV6, IPV6_FLOWLABEL_MGR):
		return IGNORED;
	// A filter would read the node's frames, and a key names the peer's pod. To ignore either would be a lie.
	case OPTION(SOL_SOCKET, SO_ATTACH_FILTER):
	case OPTION(SOL_SOCKET, SO_ATTACH_BPF):
	case OPTION(IPPROTO_TCP, TCP_MD5SIG):
	case OPTION(IPPROTO_TCP, TCP_MD5SIG_EXT):
	case OPTION(IPPROTO_TCP, OPTION_TCP_AO_ADD_KEY):
	case OPTION(IPPROTO_TCP, TCP_REPAIR):
		return FORBIDDEN;
	}
	return ALLOWED;
}

static __always_inline int treatment_for(struct bpf_sockopt *ctx, struct tag *tag)
{
	int treatment = treatment_of(ctx->level, ctx->optname);
	if (treatment != FORBIDDEN && treatment != SHADOW_MARK)
		return treatment;
	// A socket of version 0.1.0 has no boundary behind it.
	if ((tag->role != ROLE_CLIENT && tag->role != ROLE_SERVER) || !is_in_namespace(ctx))
		return FORBIDDEN;
	return treatment == FORBIDDEN ? unlisted_treatment(ctx->level, ctx->optname) : treatment;
}

SEC("cgroup/setsockopt")
int set_option(struct bpf_sockopt *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	if (tag && ctx->level == LEVEL_SWAP) {
		struct swap *swap = ctx->optval;
		if ((void *)(swap + 1) > ctx->optval_end || !loses_nothing(swap))
			return refuse(EBUSY);
		ctx->optlen = KERNEL_SKIPS;
		return ALLOW;
	}
	__u32 treatment = tag ? treatment_for(ctx, tag) : ALLOWED;
	if (!tag || treatment == ALLOWED) {
		ctx->optlen = KERNEL_USES_ORIGINAL;
		return ALLOW;
	}
	if (treatment == FORBIDDEN)
		return refuse(EPERM);
	if (ctx->level == IPPROTO_IPV6 && ctx->sk->family != AF_INET6)
		return refuse(ENOPROTOOPT);

	// The buffer is never shorter than 16 bytes, and is zero beyond `optlen`.
	int *value = ctx->optval;
	if ((void *)(value + 1) > ctx->optval_end)
		return refuse(EINVAL);
	if (treatment == TIMESTAMPING) {
		*value |= SOF_TIMESTAMPING_OPT_TSONLY;
		return ctx->optlen > 0 && ctx->optlen <= 16 ? ALLOW : refuse(EINVAL);
	}
	if (treatment == UPPER_LAYER) {
		const int tls = bpf_htonl('t' << 24 | 'l' << 16 | 's' << 8);
		return *value == tls && ctx->optlen > 0 && ctx->optlen <= 16 ? ALLOW : refuse(ENOENT);
	}
	if (treatment != IGNORED && ctx->optlen < (int)sizeof(*value))
		return refuse(EINVAL);
	if (treatment == SHADOW_V6ONLY && (tag->role == ROLE_CLIENT || tag->role == ROLE_SERVER))
		return refuse(EINVAL);
	barrier_var(treatment);
	if (treatment < SHADOWS)
		tag->shadow[treatment] = treatment == SHADOW_MARK ? *value : !!*value;
	ctx->optlen = KERNEL_SKIPS;
	return ALLOW;
}

SEC("cgroup/getsockopt")
int get_option(struct bpf_sockopt *ctx)
{
	__u32 which = treatment_of(ctx->level, ctx->optname);
	barrier_var(which);
	if (which < SHADOWS && !ctx->retval) {
		struct tag *tag = tag_of(ctx->sk);
		int *value = ctx->optval;
		if (tag && (void *)(value + 1) <= ctx->optval_end) {
			*value = tag->shadow[which];
			return ALLOW;
		}
	}
	ctx->optlen = KERNEL_USES_ORIGINAL;
	return ALLOW;
}
