// Keeps the flow table for the lane. It runs after the guard, which has tagged each socket and asked to hear of its end.

#include "flows/table.h"
#include "maps.h"

SEC("sockops")
int record_lane(struct bpf_sock_ops *ops)
{
	__u32 op = ops->op;
	bool opens = op == BPF_SOCK_OPS_ACTIVE_ESTABLISHED_CB || op == BPF_SOCK_OPS_PASSIVE_ESTABLISHED_CB;
	if (!opens && !(op == BPF_SOCK_OPS_STATE_CB && ops->args[1] == BPF_TCP_CLOSE && ops->args[0] != BPF_TCP_SYN_SENT))
		return ALLOW;
	struct bpf_sock *sk = ops->sk;
	struct tag *tag = sk ? tag_of(sk) : NULL;
	if (!tag || (tag->role != ROLE_CLIENT && tag->role != ROLE_SERVER))
		return ALLOW;

	struct flow_key key = { tag->sandbox, tag->peer, tag->local_port, tag->peer_port, IPPROTO_TCP };
	struct flow *flow = opens ? NULL : bpf_map_lookup_elem(&flows, &key);
	if (!flow && may_add_flow(key.owner)) {
		struct flow first = {
			.began = opens ? bpf_ktime_get_ns() : 0,
			.backend = tag->peer_pod,
			.backend_port = tag->peer_pod_port,
			.is_server = tag->role == ROLE_SERVER,
			.is_established = true,
		};
		flow = add_flow(&key, &first);
	}
	// With the same ports again before the router has seen the end, the two connections make one record.
	if (opens && (!flow || flow->ended))
		count_loss(key.owner, true, SENT, 0);
	if (flow && !opens) {
		flow->bytes[SENT] += ops->bytes_acked, flow->bytes[RECEIVED] += ops->bytes_received;
		flow->ended = bpf_ktime_get_ns();
	}
	return ALLOW;
}

char LICENSE[] SEC("license") = "GPL";
