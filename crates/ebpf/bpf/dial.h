// The client's side: a host socket connects only under a grant, and only to where the grant says.
#pragma once

#include <linux/errno.h>
#include <linux/in.h>
#include <linux/in6.h>

#include "maps.h"

#define AF_INET 2
#define AF_INET6 10

// As hostlane_wire::connect reads it. It lies above every errno, and below the kernel's internal codes.
#define REFUSAL_NO_GRANT 300

// Of the 31,744 that the lane has.
#define SOURCE_PORTS_PER_POD 16384
// A port in TIME_WAIT can be used again after a second, which is this many periods.
#define PERIODS_PER_SECOND 4

static __always_inline __u16 period(void)
{
	return bpf_ktime_get_coarse_ns() >> 28;
}

static __always_inline bool within_quota(__u64 sandbox)
{
	struct pod *pod = bpf_map_lookup_elem(&pods, &sandbox);
	struct usage *usage = bpf_map_lookup_elem(&usages, &sandbox);
	if (!pod || !usage)
		return false;
	__s64 open = usage->dialed + usage->accepted - usage->closed, most = pod->max_connections;
	__u32 time_waits = pod->time_waits;
	__s64 waiting = time_waits >> 16 == period() ? (time_waits & 0xffff) * PERIODS_PER_SECOND : 0;
	return open < most && open + waiting < (most > SOURCE_PORTS_PER_POD ? most : SOURCE_PORTS_PER_POD);
}

static __always_inline bool is_in_namespace(void *ctx)
{
	struct namespace *lane = only_entry(&namespace);
	return lane && lane->cookie == bpf_get_netns_cookie(ctx);
}

// Picks the route for a connect and records it in the tag, or sets the refusal and returns NULL.
static __always_inline struct route *pick_route(struct bpf_sock_addr *ctx, struct tag *tag, struct address destination)
{
	__u16 port = bpf_ntohs(ctx->user_port);
	struct grant_key key = { .sandbox = tag->sandbox, .destination = destination, .port = port };
	struct grant *grant = bpf_map_lookup_elem(&grants, &key);
	if (!grant || !is_in_namespace(ctx) || (tag->role != ROLE_SPARE && tag->role != ROLE_CLIENT))
		goto no_grant;
	if (!within_quota(tag->sandbox)) {
		refuse(EDQUOT);
		return NULL;
	}

	__u64 now = bpf_ktime_get_coarse_ns();
	if (grant->last_used != now)
		grant->last_used = now;

	struct route_key pick = { grant->id, bpf_get_prandom_u32() % grant->routes };
	struct route *route = bpf_map_lookup_elem(&routes, &pick);
	if (!route)
		goto no_grant;
	__u64 *deadline = bpf_map_lookup_elem(&leases, &route->lease);
	if (!deadline || *deadline < now)
		goto no_grant;

	tag->role = ROLE_CLIENT;
	tag->ticket = route->ticket;
	tag->local = grant->source;
	tag->peer = destination;
	tag->peer_port = port;
	tag->peer_pod = route->pod;
	tag->peer_pod_port = route->pod_port;
	return route;

no_grant:
	refuse(REFUSAL_NO_GRANT);
	return NULL;
}

// Untagged sockets in the keeper's cgroup are its own doorbells, in pods' namespaces.

SEC("cgroup/connect4")
int dial4(struct bpf_sock_addr *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	if (!tag)
		return is_in_namespace(ctx) ? refuse(EPERM) : ALLOW;
	struct route *route = pick_route(ctx, tag, mapped(ctx->user_ip4));
	if (!route)
		return 0;
	if (!is_mapped(&route->node))
		return refuse(ENETUNREACH);

	ctx->user_ip4 = route->node.word[3];
	ctx->user_port = bpf_htons(route->lane_port);
	return ALLOW;
}

SEC("cgroup/connect6")
int dial6(struct bpf_sock_addr *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	if (!tag)
		return is_in_namespace(ctx) ? refuse(EPERM) : ALLOW;
	struct route *route = pick_route(ctx, tag, READ_ADDRESS(ctx->user_ip6));
	if (!route)
		return 0;

	WRITE_ADDRESS(ctx->user_ip6, route->node);
	ctx->user_port = bpf_htons(route->lane_port);
	return ALLOW;
}

// EINVAL is what a bound socket answers.

SEC("cgroup/bind4")
int forbid_bind4(struct bpf_sock_addr *ctx)
{
	return tag_of(ctx->sk) ? refuse(EINVAL) : ALLOW;
}

SEC("cgroup/bind6")
int forbid_bind6(struct bpf_sock_addr *ctx)
{
	return tag_of(ctx->sk) ? refuse(EINVAL) : ALLOW;
}
