// A connection from its SYN to its close: who it is, and what it has used.
#pragma once

#include "dial.h"
#include "maps.h"
#include "syn_option.h"

// A doorbell costs about what the lane saves on four round trips, and so does a host socket within one node.
#define SHORT_SEGMENTS 8
#define SHORT_BYTES 16384

static __always_inline struct handshake_key handshake_key_of(struct bpf_sock_ops *ops)
{
	struct handshake_key key = { .client_port = bpf_ntohl(ops->remote_port), .lane_port = ops->local_port };
	struct address ipv6 = READ_ADDRESS(ops->remote_ip6);
	__u32 ipv4 = *(volatile __u32 *)&ops->remote_ip4;
	key.client_node = ops->family == AF_INET6 ? ipv6 : mapped(ipv4);
	return key;
}

static __always_inline void on_connect(struct bpf_sock_ops *ops, struct tag *tag)
{
	tag->local_port = ops->local_port;
	struct usage *usage = bpf_map_lookup_elem(&usages, &tag->sandbox);
	if (usage)
		__sync_fetch_and_add(&usage->dialed, 1);
	bpf_sock_ops_cb_flags_set(ops, BPF_SOCK_OPS_WRITE_HDR_OPT_CB_FLAG | BPF_SOCK_OPS_STATE_CB_FLAG);
}

static __always_inline void write_option(struct bpf_sock_ops *ops, struct tag *tag)
{
	struct syn_option option = {
		.kind = SYN_OPTION_KIND,
		.length = sizeof(option),
		.experiment = bpf_htons(SYN_OPTION_EXPERIMENT),
		.version = SYN_OPTION_VERSION,
		.shown_port = bpf_htons(tag->local_port),
		.ticket = bpf_cpu_to_be64(tag->ticket),
	};
	bpf_store_hdr_opt(ops, &option, sizeof(option), 0);
}

static __always_inline void on_accept(struct bpf_sock_ops *ops, struct tag *tag)
{
	tag->role = ROLE_SERVER;
	struct handshake_key key = handshake_key_of(ops);
	struct handshake *handshake = bpf_map_lookup_elem(&handshakes, &key);
	if (handshake) {
		tag->ticket = handshake->ticket;
		tag->local = handshake->server;
		tag->peer = tag->peer_pod = handshake->client;
		tag->peer_port = tag->peer_pod_port = handshake->shown_port;
	}

	struct accept_counts *slot = bpf_map_lookup_elem(&accept_counts, &tag->slot);
	if (slot)
		__sync_fetch_and_add(&slot->arrived, 1);
	struct usage *usage = bpf_map_lookup_elem(&usages, &tag->sandbox);
	if (usage)
		__sync_fetch_and_add(&usage->accepted, 1);
	bpf_sock_ops_cb_flags_set(ops, BPF_SOCK_OPS_STATE_CB_FLAG);
}

static __always_inline void count_close(struct bpf_sock_ops *ops, struct close_counts *close_counts)
{
	__sync_fetch_and_add(&close_counts->closed, 1);
	if (ops->data_segs_in + ops->data_segs_out <= SHORT_SEGMENTS && ops->bytes_acked + ops->bytes_received <= SHORT_BYTES)
		__sync_fetch_and_add(&close_counts->short_lived, 1);
}

static __always_inline void count_time_wait(__u64 sandbox)
{
	struct pod *pod = bpf_map_lookup_elem(&pods, &sandbox);
	__u32 now = period();
	if (pod && pod->time_waits >> 16 == now)
		__sync_fetch_and_add(&pod->time_waits, 1);
	else if (pod)
		pod->time_waits = now << 16 | 1;
}

static __always_inline void on_close(struct bpf_sock_ops *ops, struct tag *tag)
{
	// Not sooner: a segment right behind the final ACK may still be judged as part of the handshake.
	if (tag->role == ROLE_SERVER) {
		struct handshake_key key = handshake_key_of(ops);
		bpf_map_delete_elem(&handshakes, &key);
		struct accept_counts *slot = bpf_map_lookup_elem(&accept_counts, &tag->slot);
		if (slot)
			count_close(ops, &slot->close_counts);
	} else {
		struct grant_key key = { .sandbox = tag->sandbox, .destination = tag->peer, .port = tag->peer_port };
		struct grant *grant = bpf_map_lookup_elem(&grants, &key);
		if (grant)
			count_close(ops, &grant->close_counts);
		if (ops->args[0] == BPF_TCP_FIN_WAIT2 || ops->args[0] == BPF_TCP_CLOSING)
			count_time_wait(tag->sandbox);
	}
	struct usage *usage = bpf_map_lookup_elem(&usages, &tag->sandbox);
	if (usage) {
		__sync_fetch_and_add(&usage->closed, 1);
		__sync_fetch_and_add(&usage->bytes_sent, ops->bytes_acked);
		__sync_fetch_and_add(&usage->bytes_received, ops->bytes_received);
	}
	bpf_sock_ops_cb_flags_set(ops, 0);
}

SEC("sockops")
int follow(struct bpf_sock_ops *ops)
{
	__u32 op = ops->op;
	if (op == BPF_SOCK_OPS_STATE_CB && ops->args[1] != BPF_TCP_CLOSE)
		return ALLOW;
	struct bpf_sock *sk = ops->sk;
	struct tag *tag = sk ? tag_of(sk) : NULL;
	if (!tag)
		return ALLOW;

	switch (op) {
	case BPF_SOCK_OPS_TCP_CONNECT_CB:
		on_connect(ops, tag);
		break;
	case BPF_SOCK_OPS_HDR_OPT_LEN_CB:
		if (opens_connection(ops->skb_tcp_flags))
			bpf_reserve_hdr_opt(ops, sizeof(struct syn_option), 0);
		break;
	case BPF_SOCK_OPS_WRITE_HDR_OPT_CB:
		if (opens_connection(ops->skb_tcp_flags))
			write_option(ops, tag);
		break;
	case BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB:
		// From here on, no segment calls this program.
		bpf_sock_ops_cb_flags_set(ops, BPF_SOCK_OPS_STATE_CB_FLAG);
		break;
	case BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB:
		on_accept(ops, tag);
		break;
	case BPF_SOCK_OPS_STATE_CB:
		on_close(ops, tag);
		break;
	}
	return ALLOW;
}

SEC("cgroup/sock_release")
int release(struct bpf_sock *sk)
{
	struct tag *tag = tag_of(sk);
	if (!tag || (tag->role != ROLE_SPARE && tag->role != ROLE_CLIENT))
		return ALLOW;
	struct usage *usage = bpf_map_lookup_elem(&usages, &tag->sandbox);
	if (usage)
		__sync_fetch_and_add(&usage->released, 1);
	return ALLOW;
}
