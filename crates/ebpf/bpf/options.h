// Which socket options a pod may use on a host socket: those that touch only its own connection.
#pragma once

#include <asm/socket.h>
#include <linux/errno.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/net_tstamp.h>
#include <linux/tcp.h>

#include "dial.h"
#include "maps.h"

#define SOL_TLS 282
// In both IP families.
#define SO_ORIGINAL_DST 80
// Later than some distributions' headers.
#define OPTION_IP_LOCAL_PORT_RANGE 51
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
	// Allowed if timestamps come back without the packet, whose headers hold node addresses.
	TIMESTAMPING,
};

static __always_inline int socket_treatment(int name)
{
	switch (name) {
	case SO_PRIORITY:
		return SHADOW_PRIORITY;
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
	case TCP_ULP:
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
	case IP_TOS:
		return SHADOW_TOS;
	case IP_OPTIONS:
	case OPTION_IP_LOCAL_PORT_RANGE:
		return IGNORED;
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
	case IPV6_TCLASS:
		return SHADOW_TCLASS;
	case IPV6_V6ONLY:
		return SHADOW_V6ONLY;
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

static __always_inline bool reveals_node(int level, int name)
{
	if (level == IPPROTO_IP)
		return name == SO_ORIGINAL_DST || name == IP_PKTOPTIONS;
	return level == IPPROTO_IPV6 && (name == SO_ORIGINAL_DST || name == IPV6_2292PKTOPTIONS);
}

// Stores an option as the kernel would read it back.
static __always_inline void shadow(struct tag *tag, int which, int value)
{
	const int ecn = 3;
	switch (which) {
	case SHADOW_TOS:
		value &= 0xff & ~ecn;
		// The kernel derives a priority from the throughput and low-delay bits.
		if (value != tag->shadow[SHADOW_TOS])
			tag->shadow[SHADOW_PRIORITY] = 0x4620 >> ((value >> 3 & 3) * 4) & 0xf;
		tag->shadow[SHADOW_TOS] = value;
		break;
	case SHADOW_TCLASS:
		tag->shadow[SHADOW_TCLASS] = value < 0 ? 0 : value & 0xff & ~ecn;
		break;
	case SHADOW_PRIORITY:
		tag->shadow[SHADOW_PRIORITY] = value;
		break;
	case SHADOW_V6ONLY:
		tag->shadow[SHADOW_V6ONLY] = !!value;
		break;
	case SHADOW_REUSEADDR:
		tag->shadow[SHADOW_REUSEADDR] = !!value;
		break;
	case SHADOW_REUSEPORT:
		tag->shadow[SHADOW_REUSEPORT] = !!value;
		break;
	}
}

SEC("cgroup/setsockopt")
int set_option(struct bpf_sockopt *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	int treatment = tag ? treatment_of(ctx->level, ctx->optname) : ALLOWED;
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
	if (treatment != IGNORED && treatment != SHADOW_TOS && ctx->optlen < (int)sizeof(*value))
		return refuse(EINVAL);
	if (treatment == SHADOW_V6ONLY && (tag->role == ROLE_CLIENT || tag->role == ROLE_SERVER))
		return refuse(EINVAL);
	shadow(tag, treatment, *value);
	ctx->optlen = KERNEL_SKIPS;
	return ALLOW;
}

// Runs after the kernel has answered into the caller's buffer, which a second thread could be watching:
// only `hide_options` in lsm.h keeps a node's address from a determined pod.
SEC("cgroup/getsockopt")
int get_option(struct bpf_sockopt *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	int *value = ctx->optval;
	if (!tag || ctx->retval)
		goto unchanged;

	if (ctx->level == IPPROTO_IP && ctx->optname == SO_ORIGINAL_DST) {
		struct sockaddr_in *original = ctx->optval;
		if ((void *)(original + 1) > ctx->optval_end)
			goto unchanged;
		bool client = tag->role == ROLE_CLIENT;
		original->sin_addr.s_addr = client ? tag->peer.word[3] : tag->local.word[3];
		original->sin_port = bpf_htons(client ? tag->peer_port : tag->local_port);
		return ALLOW;
	}

	__u32 which = treatment_of(ctx->level, ctx->optname);
	barrier_var(which);
	if (which < SHADOWS && (void *)(value + 1) <= ctx->optval_end) {
		*value = tag->shadow[which];
		return ALLOW;
	}
unchanged:
	ctx->optlen = KERNEL_USES_ORIGINAL;
	return ALLOW;
}
