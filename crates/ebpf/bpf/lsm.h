// What only BPF LSM can refuse. A kernel without it loads the guard without these programs.
// They see the calls of every process on the node, and let those on untagged sockets pass.
#pragma once

#include <linux/sockios.h>

#include "maps.h"
#include "options.h"

struct sock;
struct file;

struct socket {
	struct sock *sk;
} __attribute__((preserve_access_index));

struct thread_info {
	unsigned long flags;
	__u32 status;
} __attribute__((preserve_access_index));

struct task_struct {
	struct thread_info thread_info;
} __attribute__((preserve_access_index));

static __always_inline bool in_32_bit_call(void)
{
	struct task_struct *task = bpf_get_current_task_btf();
#if defined(__TARGET_ARCH_x86)
	const __u32 ts_compat = 0x2;
	return task->thread_info.status & ts_compat;
#else
	const unsigned long tif_32bit = 1 << 22;
	return task->thread_info.flags & tif_32bit;
#endif
}

// These programs receive their hook's arguments as an array.

static __always_inline struct tag *tag_of_socket(struct socket *socket)
{
	struct sock *sk = socket ? socket->sk : NULL;
	return sk ? tag_of(sk) : NULL;
}

// `listen` on an unbound socket takes a port without passing the bind hook.
SEC("lsm_cgroup/socket_listen")
int forbid_listen(__u64 *arguments)
{
	struct tag *tag = tag_of_socket((struct socket *)arguments[0]);
	return tag && tag->role != ROLE_COMPANION ? refuse(EINVAL) : ALLOW;
}

// 32-bit system calls skip the cgroup's setsockopt hook, but not this one.
SEC("lsm_cgroup/socket_setsockopt")
int forbid_options(__u64 *arguments)
{
	if (!tag_of_socket((struct socket *)arguments[0]))
		return ALLOW;
	int treatment = treatment_of(arguments[1], arguments[2]);
	if (treatment == ALLOWED)
		return ALLOW;
	return treatment == FORBIDDEN || in_32_bit_call() ? refuse(EPERM) : ALLOW;
}

SEC("lsm_cgroup/socket_getsockopt")
int hide_options(__u64 *arguments)
{
	if (!reveals_node(arguments[1], arguments[2]) || !tag_of_socket((struct socket *)arguments[0]))
		return ALLOW;
	return refuse(ENOENT);
}

// A socket answers questions about its namespace's interfaces, routes and neighbours.
static __always_inline int hide_interfaces(__u64 *arguments)
{
	const __u32 last_wireless_request = 0x8bff;
	__u32 request = arguments[1];
	if (request < SIOCADDRT || request > last_wireless_request || request == SIOCOUTQNSD)
		return ALLOW;
	return tag_of_socket(bpf_sock_from_file((struct file *)arguments[0])) ? refuse(EPERM) : ALLOW;
}

SEC("lsm_cgroup/file_ioctl")
int forbid_ioctl(__u64 *arguments)
{
	return hide_interfaces(arguments);
}

// Linux 6.8 split this hook from the one above.
SEC("lsm_cgroup/file_ioctl_compat")
int forbid_ioctl32(__u64 *arguments)
{
	return hide_interfaces(arguments);
}
