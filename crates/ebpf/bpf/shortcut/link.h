// Whether a packet may go straight to the pod's end of its veth, which saves a turn in the kernel's backlog.
#pragma once

#include "../common.h"

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct sk_buff;

struct Qdisc {
	int (*enqueue)(struct sk_buff *, struct Qdisc *, struct sk_buff **);
};

struct net_device {
	struct Qdisc *qdisc;
};

struct sk_buff {
	struct net_device *dev;
};
#pragma clang attribute pop

extern __u32 LINUX_KERNEL_VERSION __kconfig;
extern void *bpf_cast_to_kern_ctx(void *) __ksym __weak;

// Before Linux 6.7, the pod's interface would not count the packet. And a queue may be somebody's bandwidth limit.
static __always_inline bool may_skip_link(struct __sk_buff *skb)
{
	return LINUX_KERNEL_VERSION >= KERNEL_VERSION(6, 7, 0) &&
	       !((struct sk_buff *)bpf_cast_to_kern_ctx(skb))->dev->qdisc->enqueue;
}
