// Whether a program's socket can be replaced by a host socket with nothing lost.
//
// The shim and the keeper see only some calls, so they ask here, where the kernel's own record can be read. The answer
// protects nobody but the program that asks, and tells only of sockets that it holds.
#pragma once

#include <linux/errno.h>
#include <linux/in.h>

#include "common.h"

#include <bpf/bpf_core_read.h>

// As hostlane_wire::connect has them.
#define LEVEL_SWAP 0x686c
struct swap {
	__u32 own;
	__u32 host;
	// The descriptors of `own`, and its epoll registrations, that the caller knows of.
	__u32 references;
	__u32 watches;
};

#define SOCK_STREAM 1

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct hlist_node {
	struct hlist_node *next;
};

struct hlist_head {
	struct hlist_node *first;
};

struct file {
	void *private_data;
	struct hlist_head *f_ep;
	// From Linux 6.13, where zero is one reference.
	struct {
		struct {
			long counter;
		} refcnt;
	} f_ref;
	struct {
		long counter;
	} f_count;
};

struct fdtable {
	unsigned int max_fds;
	struct file **fd;
};

struct files_struct {
	struct fdtable *fdt;
};

struct task_struct {
	struct files_struct *files;
};

struct socket {
	struct file *file;
	struct sock *sk;
};

struct sock_common {
	unsigned long skc_flags;
	int skc_bound_dev_if;
};

struct sock {
	struct sock_common __sk_common;
	__u16 sk_type, sk_protocol;
	long sk_rcvtimeo, sk_sndtimeo, sk_rcvlowat, sk_lingertime, sk_userlocks, sk_mark, sk_priority, sk_tsflags,
		sk_max_pacing_rate;
	struct sk_filter *sk_filter;
};

struct inet_sock {
	long tos, uc_ttl, min_ttl;
};

struct inet_connection_sock {
	long icsk_user_timeout, icsk_syn_retries, icsk_ca_setsockopt;
};

struct tcp_options_received {
	long user_mss;
};

struct tcp_sock {
	long nonagle, keepalive_time, keepalive_intvl, keepalive_probes, notsent_lowat, window_clamp, linger2,
		fastopen_connect;
	struct tcp_options_received rx_opt;
	struct tcp_md5sig_info *md5sig_info;
};
#pragma clang attribute pop

static __always_inline struct file *file_at(__u32 descriptor)
{
	struct fdtable *table = BPF_CORE_READ((struct task_struct *)bpf_get_current_task(), files, fdt);
	struct file *file = NULL;
	if (descriptor < BPF_CORE_READ(table, max_fds))
		bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(table, fd) + descriptor);
	return file;
}

static __always_inline struct sock *tcp_socket_of(struct file *file)
{
	struct socket *socket = BPF_CORE_READ(file, private_data);
	struct sock *sk = file && BPF_CORE_READ(socket, file) == file ? BPF_CORE_READ(socket, sk) : NULL;
	return BPF_CORE_READ(sk, sk_type) == SOCK_STREAM && BPF_CORE_READ(sk, sk_protocol) == IPPROTO_TCP ? sk : NULL;
}

// Descriptors in any process, messages in flight and io_urings each hold one.
static __always_inline long references_to(struct file *file)
{
	if (bpf_core_field_exists(file->f_ref))
		return BPF_CORE_READ(file, f_ref.refcnt.counter) + 1;
	return BPF_CORE_READ(file, f_count.counter);
}

// Counts no further than two.
static __always_inline __u32 watches_of(struct file *file)
{
	struct hlist_head *list = BPF_CORE_READ(file, f_ep);
	struct hlist_node *first = list ? BPF_CORE_READ(list, first) : NULL;
	return !first ? 0 : BPF_CORE_READ(first, next) ? 2 : 1;
}

// Kernels differ in these fields' widths. A host socket may have more than `own`: the pod's sysctls, as options.
#define FIELD(type, sk, field) BPF_CORE_READ_BITFIELD_PROBED((struct type *)(sk), field)
#define LACKS(type, field) \
	({ __u64 wanted = FIELD(type, own, field); wanted && wanted != FIELD(type, host, field); })

static __always_inline bool lacks_an_option(struct sock *host, struct sock *own)
{
	return FIELD(sock, own, __sk_common.skc_flags) & ~FIELD(sock, host, __sk_common.skc_flags) ||
	       LACKS(sock, __sk_common.skc_bound_dev_if) || LACKS(sock, sk_rcvtimeo) || LACKS(sock, sk_sndtimeo) ||
	       LACKS(sock, sk_rcvlowat) || LACKS(sock, sk_lingertime) || LACKS(sock, sk_userlocks) ||
	       LACKS(sock, sk_mark) || LACKS(sock, sk_priority) || LACKS(sock, sk_tsflags) ||
	       LACKS(sock, sk_max_pacing_rate) || BPF_CORE_READ(own, sk_filter) ||
	       LACKS(inet_sock, tos) || LACKS(inet_sock, uc_ttl) || LACKS(inet_sock, min_ttl) ||
	       LACKS(inet_connection_sock, icsk_user_timeout) || LACKS(inet_connection_sock, icsk_syn_retries) ||
	       LACKS(inet_connection_sock, icsk_ca_setsockopt) ||
	       LACKS(tcp_sock, nonagle) || LACKS(tcp_sock, keepalive_time) || LACKS(tcp_sock, keepalive_intvl) ||
	       LACKS(tcp_sock, keepalive_probes) || LACKS(tcp_sock, notsent_lowat) || LACKS(tcp_sock, window_clamp) ||
	       LACKS(tcp_sock, linger2) || LACKS(tcp_sock, fastopen_connect) || LACKS(tcp_sock, rx_opt.user_mss) ||
	       (bpf_core_field_exists(struct tcp_sock, md5sig_info) && BPF_CORE_READ((struct tcp_sock *)own, md5sig_info));
}

static __always_inline bool loses_nothing(const struct swap *swap)
{
	struct file *file = file_at(swap->own);
	struct sock *own = tcp_socket_of(file), *host = tcp_socket_of(file_at(swap->host));
	return own && host && references_to(file) == swap->references && watches_of(file) == swap->watches &&
	       !lacks_an_option(host, own);
}
