// The flows that the node has lately forwarded, and what it did to them.
#pragma once

#include "replay.h"

#define ENTRIES 16384
// In nanoseconds.
#define LIFETIME 500000000ULL
// No route has a smaller MTU, even with the tunnel's headers.
#define ALWAYS_FITS 480
// The tag of a packet that has no entry. Conntrack's timeout must still be put right.
#define NO_ENTRY 0xffff

// src/shortcut.rs mirrors these.
struct settings {
	// Entries of any other are void.
	__u64 generation;
	// Secret, so that no pod can choose which entry its flows compete for.
	__u64 seed[5];
	__u32 tcp_timeout;
	__be32 vni;
	__be16 port;
	__u8 reserved[6];
};

// Where a packet entered the node. The addresses are the tunnel's.
struct origin {
	struct address source;
	struct address destination;
	__u64 link;
};

struct entry {
	struct bpf_spin_lock lock;
	__u16 nonce;
	// The longest segment that has come out whole.
	__u16 longest;
	struct tuple tuple;
	struct origin origin;
	struct outcome outcome;
	__u64 generation;
	__u64 began;
	// That have taken the shortcut.
	__u64 bytes;
	// Whether any packet of the flow has come out, and whether one has with this nonce.
	bool has_left;
	bool is_proven;
	bool is_closed;
	__u8 reserved[5];
};

MAP(configuration, ARRAY, 0, 1, __u32, struct settings);
// Unlike a hash map's elements, these cannot change owner under a reader.
MAP(cache, ARRAY, 0, ENTRIES, __u32, struct entry);

typedef __u64 __attribute__((may_alias)) long_alias;

// Without its last two bytes.
static __always_inline __u64 word_of(struct tuple *tuple, int index)
{
	return ((long_alias *)tuple)[index] & (index == 4 ? bpf_cpu_to_be64(~0xffffULL) : ~0ULL);
}

static __always_inline bool same_flow(struct tuple *left, struct tuple *right)
{
	__u64 different = 0;
	for (int index = 0; index < 5; index++)
		different |= word_of(left, index) ^ word_of(right, index);
	return !different;
}

static __always_inline bool same_origin(struct origin *left, struct origin *right)
{
	return left->link == right->link && same_address(&left->source, &right->source) &&
	       same_address(&left->destination, &right->destination);
}

static __always_inline bool is_in_use(struct entry *entry, __u64 now)
{
	return now < entry->began + 2 * LIFETIME && !entry->is_closed;
}

// A flow has two places. This is the one that it holds, or else its better chance. Only the lock makes that certain.
static __always_inline struct entry *entry_of(struct tuple *tuple, struct settings *settings, __u64 now)
{
	__u64 hash = 0;
	for (int index = 0; index < 5; index++) {
		hash = (hash ^ word_of(tuple, index) ^ settings->seed[index]) * 0x9e3779b97f4a7c15;
		hash ^= hash >> 32;
	}
	__u32 place = hash % ENTRIES;
	struct entry *first = bpf_map_lookup_elem(&cache, &place);
	if (!first || same_flow(&first->tuple, tuple))
		return first;
	place = (hash >> 32) % ENTRIES;
	struct entry *second = bpf_map_lookup_elem(&cache, &place);
	return second && (same_flow(&second->tuple, tuple) || is_in_use(first, now)) ? second : first;
}

// Gives the entry to this flow for a lifetime, with nothing proven.
static __always_inline void renew(struct entry *entry, struct tuple *tuple, struct origin *origin, bool goes_on)
{
	entry->tuple = *tuple, entry->origin = *origin;
	entry->nonce = entry->nonce % (NO_ENTRY - 1) + 1;
	entry->longest = ALWAYS_FITS, entry->is_proven = entry->is_closed = false;
	if (!goes_on)
		entry->bytes = entry->has_left = 0;
}
