// getsockname, getpeername and accept answer with pod addresses, in whichever process holds the socket.
#pragma once

#include "maps.h"

SEC("cgroup/getsockname4")
int own_name4(struct bpf_sock_addr *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	if (tag) {
		ctx->user_ip4 = tag->local.word[3];
		ctx->user_port = bpf_htons(tag->local_port);
	}
	return ALLOW;
}

SEC("cgroup/getsockname6")
int own_name6(struct bpf_sock_addr *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	if (tag) {
		WRITE_ADDRESS(ctx->user_ip6, tag->local);
		ctx->user_port = bpf_htons(tag->local_port);
	}
	return ALLOW;
}

SEC("cgroup/getpeername4")
int peer_name4(struct bpf_sock_addr *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	if (tag) {
		ctx->user_ip4 = tag->peer.word[3];
		ctx->user_port = bpf_htons(tag->peer_port);
	}
	return ALLOW;
}

SEC("cgroup/getpeername6")
int peer_name6(struct bpf_sock_addr *ctx)
{
	struct tag *tag = tag_of(ctx->sk);
	if (tag) {
		WRITE_ADDRESS(ctx->user_ip6, tag->peer);
		ctx->user_port = bpf_htons(tag->peer_port);
	}
	return ALLOW;
}
