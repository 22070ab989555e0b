// What every program uses: maps, addresses, and reading from a packet.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// IPv6 or IPv4-mapped.
struct address {
	__u32 word[4];
};

struct ipv6_header {
	__be32 first;
	__be16 length;
	__u8 protocol;
	__u8 hops;
	struct address source;
	struct address destination;
};

#define IP_FRAGMENT 0x3fff

typedef __u32 __attribute__((may_alias)) word_alias;

#define MAP(name, map_type, flags, entries, key_type, value_type) \
	struct {                                                  \
		__uint(type, BPF_MAP_TYPE_##map_type);            \
		__uint(map_flags, flags);                         \
		__uint(max_entries, entries);                     \
		__type(key, key_type);                            \
		__type(value, value_type);                        \
	} name SEC(".maps")

static __always_inline void *only_entry(void *array)
{
	__u32 first = 0;
	return bpf_map_lookup_elem(array, &first);
}

static __always_inline struct address mapped(__u32 ipv4)
{
	return (struct address){ { 0, 0, bpf_htonl(0xffff), ipv4 } };
}

static __always_inline bool is_mapped(const struct address *a)
{
	return !a->word[0] && !a->word[1] && a->word[2] == bpf_htonl(0xffff);
}

static __always_inline bool same_address(const struct address *a, const struct address *b)
{
	return !((a->word[0] ^ b->word[0]) | (a->word[1] ^ b->word[1]) | (a->word[2] ^ b->word[2]) |
		 (a->word[3] ^ b->word[3]));
}

// The verifier wants each word of a context read or written by its own instruction.
#define READ_ADDRESS(field)                                                                  \
	((struct address){ { *(volatile __u32 *)&(field)[0], *(volatile __u32 *)&(field)[1], \
			     *(volatile __u32 *)&(field)[2], *(volatile __u32 *)&(field)[3] } })

#define WRITE_ADDRESS(field, from)                               \
	do {                                                     \
		*(volatile __u32 *)&(field)[0] = (from).word[0]; \
		*(volatile __u32 *)&(field)[1] = (from).word[1]; \
		*(volatile __u32 *)&(field)[2] = (from).word[2]; \
		*(volatile __u32 *)&(field)[3] = (from).word[3]; \
	} while (0)

// Copies whole words. Most headers lie where they can be read without a call.
static __always_inline bool load(struct __sk_buff *skb, __u32 offset, void *to, const __u32 size)
{
	barrier_var(offset);
	void *from = (void *)(long)skb->data + (offset & 0xff);
	if (offset > 0xff || from + size > (void *)(long)skb->data_end)
		return !bpf_skb_load_bytes(skb, offset, to, size);
	for (__u32 word = 0; word < size / sizeof(__u32); word++)
		((word_alias *)to)[word] = ((word_alias *)from)[word];
	return true;
}
