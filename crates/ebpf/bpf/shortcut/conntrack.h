// What the shortcut asks of conntrack. libbpf finds these fields in the running kernel's types.
#pragma once

#include "packet.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
union nf_inet_addr {
	__u32 all[4];
};

union nf_conntrack_man_proto {
	__be16 all;
};

struct nf_conntrack_man {
	union nf_inet_addr u3;
	union nf_conntrack_man_proto u;
};

struct nf_conntrack_tuple {
	struct nf_conntrack_man src;
	struct {
		union nf_inet_addr u3;
		union {
			__be16 all;
		} u;
	} dst;
};

struct nf_conntrack_tuple_hash {
	struct nf_conntrack_tuple tuple;
};

struct ip_ct_tcp {
	__u8 state;
};

union nf_conntrack_proto {
	struct ip_ct_tcp tcp;
};

struct nf_conn {
	struct nf_conntrack_tuple_hash tuplehash[2];
	union nf_conntrack_proto proto;
};
#pragma clang attribute pop

struct bpf_ct_opts {
	__s32 netns_id;
	__s32 error;
	__u8 l4proto;
	__u8 dir;
	__u8 reserved[2];
};

#define TCP_CONNTRACK_ESTABLISHED 3

extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, __u32, struct bpf_ct_opts *,
					 __u32) __ksym;
extern int bpf_ct_change_timeout(struct nf_conn *, __u32) __ksym;
extern void bpf_ct_release(struct nf_conn *) __ksym;

#define ADDRESS_OF(end, ipv6) ((ipv6) ? READ_ADDRESS((end).u3.all) : mapped((end).u3.all[0]))

// The assembly differs between its uses, which keeps them apart: the verifier wants constant offsets.
#define COPY_TUPLE(to, ct, direction)                                                         \
	do {                                                                                  \
		(to)->source = ADDRESS_OF((ct)->tuplehash[direction].tuple.src, (to)->ipv6);  \
		(to)->destination = ADDRESS_OF((ct)->tuplehash[direction].tuple.dst, (to)->ipv6); \
		(to)->ports[0] = (ct)->tuplehash[direction].tuple.src.u.all;                  \
		(to)->ports[1] = (ct)->tuplehash[direction].tuple.dst.u.all;                  \
		asm volatile("# " #direction ::: "memory");                                   \
	} while (0)

enum stage { UNTRACKED, OPENING_OR_CLOSING, ESTABLISHED };

// Turns the tuple of a packet that is leaving back into the one that it came with.
//
// Conntrack has lost count of a connection's bytes. It would forget within minutes one that seems to wait for an
// acknowledgement, and keep as long one that was reset. So this also sets the timeout of a TCP connection.
static __always_inline enum stage undo_translation(struct __sk_buff *skb, struct tuple *tuple, __u32 tcp_timeout)
{
	struct bpf_ct_opts options = { .netns_id = BPF_F_CURRENT_NETNS, .l4proto = tuple->protocol };
	struct bpf_sock_tuple answer = {};
	struct nf_conn *ct;
	if (tuple->ipv6) {
		__builtin_memcpy(answer.ipv6.saddr, &tuple->destination, sizeof(tuple->destination));
		__builtin_memcpy(answer.ipv6.daddr, &tuple->source, sizeof(tuple->source));
		answer.ipv6.sport = tuple->ports[1], answer.ipv6.dport = tuple->ports[0];
		ct = bpf_skb_ct_lookup(skb, &answer, sizeof(answer.ipv6), &options, sizeof(options));
	} else {
		answer.ipv4 = (typeof(answer.ipv4)){ tuple->destination.word[3], tuple->source.word[3], tuple->ports[1],
						     tuple->ports[0] };
		ct = bpf_skb_ct_lookup(skb, &answer, sizeof(answer.ipv4), &options, sizeof(options));
	}
	if (!ct)
		return UNTRACKED;
	if (options.dir)
		COPY_TUPLE(tuple, ct, 0);
	else
		COPY_TUPLE(tuple, ct, 1);
	bool is_tcp = tuple->protocol == IPPROTO_TCP;
	bool is_settled = !is_tcp || ct->proto.tcp.state == TCP_CONNTRACK_ESTABLISHED;
	if (is_tcp && is_settled)
		bpf_ct_change_timeout(ct, tcp_timeout);
	bpf_ct_release(ct);
	return is_settled ? ESTABLISHED : OPENING_OR_CLOSING;
}
