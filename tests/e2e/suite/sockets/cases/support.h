// Each case is a small program that must behave on the lane as it does on the overlay. It talks to
// partner.py in another pod, whose address is in $PARTNER. $LANE is set when both pods have the shim.
#pragma once
#define _GNU_SOURCE

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ECHO_PORT = 7000, CONTROL_PORT = 7001, CLOSED_PORT = 7002 };
enum { TIMEOUT_MS = 20000 };
// The exit status of a case that worked, but not on the path that it expected.
enum { WRONG_PATH = 3 };

struct test_case {
	const char *name;
	void (*run)(void);
	// Not a case, but what one runs after `exec`.
	bool sequel;
};

#define ENTRY(name, sequel)                                                         \
	static void name(void);                                                     \
	__attribute__((used, section("cases"))) static const struct test_case *const \
		name##_entry = &(const struct test_case){ #name, name, sequel };    \
	static void name(void)
#define CASE(name) ENTRY(name, false)
#define SEQUEL(name) ENTRY(name, true)

_Noreturn void fail(int status, const char *file, int line, const char *what);
#define CHECK(condition) ((condition) ? (void)0 : fail(1, __FILE__, __LINE__, #condition))
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))
#define PATH(condition) (!lane || (condition) ? (void)0 : fail(WRONG_PATH, __FILE__, __LINE__, #condition))
// The connection works, from a host socket if the pod has the shim.
#define ON_LANE(fd) (CHECK(echoes(fd)), PATH(is_host_socket(fd)))
#define ON_OVERLAY(fd) (CHECK(echoes(fd)), CHECK(!is_host_socket(fd)))

extern bool lane;
// The partner's address family.
extern int family;

struct address {
	union {
		struct sockaddr any;
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	};
	socklen_t length;
};

struct address partner(int port);
struct address wildcard(int port);
struct address loopback(int port);
// The same address for an AF_INET6 socket.
struct address as_ipv6(struct address address);
struct address local_address(int fd);
struct address peer_address(int fd);
struct address with_port(struct address address, int port);
int port_of(struct address address);
bool same_host(struct address left, struct address right);

int tcp(int flags);
int connect_to(int fd, struct address address);
// A connection to the partner's echo server.
int dial(void);
int listen_on(int fd, struct address address);
// On a port that the kernel picks.
int listener(int flags);
// Has the partner connect to a port of this pod, and echo there. Returns its errno.
int invite(int port);
void invite_to(int listener);
// Accepts the partner's connection, and checks the addresses that it shows.
int take(int listener);

int get_option(int fd, int level, int name);
void set_option(int fd, int level, int name, int value);
bool ready(int fd, short events, int milliseconds);
bool echoes(int fd);
bool is_host_socket(int fd);
unsigned long long cookie(int fd);

// A new epoll set, in which `fd` has the data WATCH_DATA.
int watch(int fd, unsigned events);
#define WATCH_DATA 0x1122334455667788ULL
// The events of that registration, or none.
unsigned next_events(int epoll, int milliseconds);
// The epoll set announces the partner's connection, with no doorbell.
void accepts_directly(int epoll, int listener);

// A system call that no preloaded library can see.
long raw_syscall(long number, long a, long b, long c, long d);
long raw_setsockopt(int fd, int level, int name, const void *value, size_t length);
void set_descriptor_limit(int limit);
// Forks. The child has the parent's timeout.
pid_t spawn(void);
// Waits for a child, and ends as it did if it failed.
void join(pid_t child);
_Noreturn void exec_sequel(const char *name);
