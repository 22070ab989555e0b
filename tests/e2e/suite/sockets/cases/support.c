#include "support.h"

#include <arpa/inet.h>

#define OPTION_COOKIE 57
#define OPTION_NETNS_COOKIE 71

extern const struct test_case *const __start_cases[], *const __stop_cases[];

bool lane;
int family;
static struct address partner_address;
static unsigned long long pod_netns;

void fail(int status, const char *file, int line, const char *what)
{
	dprintf(STDERR_FILENO, "%s:%d: %s (errno %d)\n", strrchr(file, '/') + 1, line, what, errno);
	_exit(status);
}

static struct address parse(const char *text)
{
	struct address address = { .v4.sin_family = AF_INET, .length = sizeof(struct sockaddr_in) };
	if (inet_pton(AF_INET, text, &address.v4.sin_addr) == 1)
		return address;
	address = (struct address){ .v6.sin6_family = AF_INET6, .length = sizeof(struct sockaddr_in6) };
	CHECK(inet_pton(AF_INET6, text, &address.v6.sin6_addr) == 1);
	return address;
}

// Both families keep the port in the same place.
struct address with_port(struct address address, int port)
{
	address.v4.sin_port = htons(port);
	return address;
}

int port_of(struct address address)
{
	return ntohs(address.v4.sin_port);
}

struct address partner(int port)
{
	return with_port(partner_address, port);
}

struct address wildcard(int port)
{
	return with_port(parse(family == AF_INET ? "0.0.0.0" : "::"), port);
}

struct address loopback(int port)
{
	return with_port(parse(family == AF_INET ? "127.0.0.1" : "::1"), port);
}

struct address as_ipv6(struct address address)
{
	if (address.any.sa_family == AF_INET6)
		return address;
	struct address mapped = with_port(parse("::ffff:0.0.0.0"), port_of(address));
	memcpy(&mapped.v6.sin6_addr.s6_addr[12], &address.v4.sin_addr, 4);
	return mapped;
}

bool same_host(struct address left, struct address right)
{
	left = as_ipv6(left), right = as_ipv6(right);
	return IN6_ARE_ADDR_EQUAL(&left.v6.sin6_addr, &right.v6.sin6_addr);
}

struct address local_address(int fd)
{
	struct address address = { .length = sizeof(address.v6) };
	CHECK(getsockname(fd, &address.any, &address.length) == 0);
	return address;
}

struct address peer_address(int fd)
{
	struct address address = { .length = sizeof(address.v6) };
	CHECK(getpeername(fd, &address.any, &address.length) == 0);
	return address;
}

int tcp(int flags)
{
	int fd = socket(family, SOCK_STREAM | flags, 0);
	CHECK(fd >= 0);
	return fd;
}

int connect_to(int fd, struct address address)
{
	return connect(fd, &address.any, address.length);
}

int dial(void)
{
	int fd = tcp(0);
	CHECK(connect_to(fd, partner(ECHO_PORT)) == 0);
	return fd;
}

int listen_on(int fd, struct address address)
{
	CHECK(bind(fd, &address.any, address.length) == 0 && listen(fd, 128) == 0);
	return fd;
}

int listener(int flags)
{
	return listen_on(tcp(flags), wildcard(0));
}

int invite(int port)
{
	int control = tcp(0);
	unsigned short request = htons(port);
	unsigned char error;
	CHECK(connect_to(control, partner(CONTROL_PORT)) == 0);
	CHECK(write(control, &request, 2) == 2 && read(control, &error, 1) == 1);
	close(control);
	return error;
}

void invite_to(int listener)
{
	CHECK(invite(port_of(local_address(listener))) == 0);
}

int take(int listener)
{
	struct address peer = { .length = sizeof(peer.v6) };
	errno = EDOM;
	int fd = accept(listener, &peer.any, &peer.length);
	CHECK(fd >= 0 && errno == EDOM);
	CHECK(peer.any.sa_family == local_address(listener).any.sa_family);
	CHECK(same_host(peer, partner_address) && same_host(peer_address(fd), partner_address));
	CHECK(port_of(peer) == port_of(peer_address(fd)));
	CHECK(port_of(local_address(fd)) == port_of(local_address(listener)));
	CHECK(fcntl(fd, F_GETFD) == 0 && !(fcntl(fd, F_GETFL) & O_NONBLOCK));
	return fd;
}

int get_option(int fd, int level, int name)
{
	int value;
	CHECK(getsockopt(fd, level, name, &value, &(socklen_t){ sizeof(value) }) == 0);
	return value;
}

void set_option(int fd, int level, int name, int value)
{
	CHECK(setsockopt(fd, level, name, &value, sizeof(value)) == 0);
}

static unsigned long long wide_option(int fd, int name)
{
	unsigned long long value;
	CHECK(getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){ sizeof(value) }) == 0);
	return value;
}

unsigned long long cookie(int fd)
{
	return wide_option(fd, OPTION_COOKIE);
}

bool is_host_socket(int fd)
{
	return wide_option(fd, OPTION_NETNS_COOKIE) != pod_netns;
}

bool ready(int fd, short events, int milliseconds)
{
	// A count that the compiler cannot know makes a fortified build call __poll_chk.
	volatile nfds_t count = 1;
	struct pollfd entries[] = { { fd, events, 0 } };
	return poll(entries, count, milliseconds) == 1;
}

bool echoes(int fd)
{
	char byte = 0;
	return ready(fd, POLLOUT, TIMEOUT_MS) && write(fd, "x", 1) == 1 && ready(fd, POLLIN, TIMEOUT_MS) &&
	       read(fd, &byte, 1) == 1 && byte == 'x';
}

int watch(int fd, unsigned events)
{
	int epoll = epoll_create1(0);
	CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){ events, { .u64 = WATCH_DATA } }) == 0);
	return epoll;
}

unsigned next_events(int epoll, int milliseconds)
{
	struct epoll_event event = { 0 };
	int count = epoll_wait(epoll, &event, 1, milliseconds);
	CHECK(count == 0 || (count == 1 && event.data.u64 == WATCH_DATA));
	return event.events;
}

void accepts_directly(int epoll, int listener)
{
	invite_to(listener);
	CHECK(next_events(epoll, TIMEOUT_MS) == EPOLLIN);
	PATH(!ready(listener, POLLIN, 0));
	int fd = take(listener);
	ON_LANE(fd);
	close(fd);
}

static long system_call(long number, long a, long b, long c, long d, long e)
{
#if defined(__x86_64__)
	register long fourth __asm__("r10") = d, fifth __asm__("r8") = e;
	__asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(fourth), "r"(fifth)
			 : "rcx", "r11", "memory");
	return number;
#else
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
	register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
	__asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4) : "memory");
	return x0;
#endif
}

long raw_syscall(long number, long a, long b, long c, long d)
{
	return system_call(number, a, b, c, d, 0);
}

long raw_setsockopt(int fd, int level, int name, const void *value, size_t length)
{
	return system_call(SYS_setsockopt, fd, level, name, (long)value, length);
}

void set_descriptor_limit(int limit)
{
	struct rlimit limits;
	CHECK(getrlimit(RLIMIT_NOFILE, &limits) == 0);
	limits.rlim_cur = limit;
	CHECK(setrlimit(RLIMIT_NOFILE, &limits) == 0);
}

static void limit_time(void)
{
	alarm(2 * TIMEOUT_MS / 1000);
}

pid_t spawn(void)
{
	pid_t child = fork();
	CHECK(child >= 0);
	if (child == 0)
		limit_time();
	return child;
}

void join(pid_t child)
{
	int status;
	CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
	if (WEXITSTATUS(status))
		_exit(WEXITSTATUS(status));
}

void exec_sequel(const char *name)
{
	execl("/proc/self/exe", "cases", name, (char *)NULL);
	fail(1, __FILE__, __LINE__, "exec");
}

// Runs the case that is named, or lists them all.
int main(int count, char **arguments)
{
	for (const struct test_case *const *entry = __start_cases; entry < __stop_cases; entry++) {
		if (count == 1 && !(*entry)->sequel)
			puts((*entry)->name);
		if (count == 1 || strcmp(arguments[1], (*entry)->name))
			continue;
		lane = getenv("LANE");
		partner_address = parse(getenv("PARTNER"));
		family = partner_address.any.sa_family;
		int own = socket(family, SOCK_DGRAM, 0);
		pod_netns = wide_option(own, OPTION_NETNS_COOKIE);
		close(own);
		limit_time();
		(*entry)->run();
		return 0;
	}
	return count == 1 ? 0 : 2;
}
