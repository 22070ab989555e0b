// Ways of connecting.
#include "support.h"

#include <sys/mman.h>
#include <sys/sendfile.h>

static void start_connecting(int fd)
{
	FAILS(connect_to(fd, partner(ECHO_PORT)), EINPROGRESS);
}

CASE(connect_keeps_errno_and_flags)
{
	int blocking = tcp(0), hasty = tcp(SOCK_NONBLOCK | SOCK_CLOEXEC);
	errno = EDOM;
	CHECK(connect_to(blocking, partner(ECHO_PORT)) == 0 && errno == EDOM);
	start_connecting(hasty);
	ON_LANE(blocking), ON_LANE(hasty);
	CHECK(fcntl(blocking, F_GETFD) == 0 && !(fcntl(blocking, F_GETFL) & O_NONBLOCK));
	CHECK(fcntl(hasty, F_GETFD) == FD_CLOEXEC && fcntl(hasty, F_GETFL) & O_NONBLOCK);
	CHECK(same_host(peer_address(hasty), partner(0)) && port_of(peer_address(hasty)) == ECHO_PORT);
}

// As nginx does when it proxies.
CASE(epoll_before_connect)
{
	int fd = tcp(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN | EPOLLOUT | EPOLLET);
	start_connecting(fd);
	CHECK(next_events(epoll, TIMEOUT_MS) == EPOLLOUT);
	ON_LANE(fd);
	CHECK(epoll_ctl(epoll, EPOLL_CTL_DEL, fd, NULL) == 0);
}

CASE(two_epoll_sets_before_connect)
{
	int fd = tcp(SOCK_NONBLOCK), first = watch(fd, EPOLLOUT), second = watch(fd, EPOLLOUT);
	start_connecting(fd);
	CHECK(next_events(first, TIMEOUT_MS) == EPOLLOUT && next_events(second, TIMEOUT_MS) == EPOLLOUT);
	ON_OVERLAY(fd);
}

CASE(a_spent_one_shot_stays_spent_after_connect)
{
	int fd = tcp(0), epoll = watch(fd, EPOLLOUT | EPOLLONESHOT);
	CHECK(next_events(epoll, 0) && connect_to(fd, partner(ECHO_PORT)) == 0 && !next_events(epoll, 0));
	ON_OVERLAY(fd);
}

// As ab and redis-benchmark do.
CASE(connect_twice)
{
	int fd = tcp(SOCK_NONBLOCK);
	start_connecting(fd);
	CHECK(ready(fd, POLLOUT, TIMEOUT_MS) && connect_to(fd, partner(ECHO_PORT)) == 0);
	FAILS(connect_to(fd, partner(ECHO_PORT)), EISCONN);
	ON_LANE(fd);
}

CASE(a_refused_socket_dials_again)
{
	int blocking = tcp(0), hasty = tcp(SOCK_NONBLOCK);
	FAILS(connect_to(blocking, partner(CLOSED_PORT)), ECONNREFUSED);
	CHECK(connect_to(blocking, partner(ECHO_PORT)) == 0 && echoes(blocking));
	FAILS(connect_to(hasty, partner(CLOSED_PORT)), EINPROGRESS);
	CHECK(ready(hasty, POLLOUT, TIMEOUT_MS));
	FAILS(connect_to(hasty, partner(CLOSED_PORT)), ECONNREFUSED);
	start_connecting(hasty);
	CHECK(echoes(hasty));
}

CASE(a_disconnected_socket_reaches_the_pods_own_loopback)
{
	int own = listen_on(tcp(0), loopback(0)), fd = dial();
	ON_LANE(fd);
	set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	CHECK(connect(fd, &(struct sockaddr){ .sa_family = AF_UNSPEC }, sizeof(struct sockaddr)) == 0);
	CHECK(connect_to(fd, local_address(own)) == 0 && accept(own, NULL, NULL) >= 0);
	CHECK(get_option(fd, IPPROTO_TCP, TCP_NODELAY));
}

// As the JVM does.
CASE(an_ipv6_socket_dials_a_mapped_address)
{
	int fd = socket(AF_INET6, SOCK_STREAM, 0), strict = socket(AF_INET6, SOCK_STREAM, 0);
	set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	CHECK(connect_to(fd, as_ipv6(partner(ECHO_PORT))) == 0);
	ON_LANE(fd);
	CHECK(peer_address(fd).any.sa_family == AF_INET6 && same_host(peer_address(fd), partner(0)));
	set_option(strict, IPPROTO_IPV6, IPV6_V6ONLY, 1);
	int result = connect_to(strict, as_ipv6(partner(ECHO_PORT)));
	CHECK(family == AF_INET ? result == -1 && errno == ENETUNREACH : result == 0);
}

CASE(bind_before_connect)
{
	int fd = tcp(0);
	struct address any = wildcard(0);
	CHECK(bind(fd, &any.any, any.length) == 0);
	int port = port_of(local_address(fd));
	CHECK(connect_to(fd, partner(ECHO_PORT)) == 0 && port_of(local_address(fd)) == port);
	ON_OVERLAY(fd);
}

CASE(options_survive_connect)
{
	static const int options[][3] = {
		{ IPPROTO_TCP, TCP_NODELAY, 1 },  { IPPROTO_TCP, TCP_KEEPIDLE, 77 },
		{ SOL_SOCKET, SO_KEEPALIVE, 1 },  { IPPROTO_TCP, TCP_USER_TIMEOUT, 30000 },
		{ SOL_SOCKET, SO_RCVBUF, 40000 }, { SOL_SOCKET, SO_SNDBUF, 50000 },
		{ IPPROTO_IP, IP_TOS, 0x10 },     { SOL_SOCKET, SO_REUSEADDR, 1 },
	};
	enum { COUNT = sizeof(options) / sizeof(*options) };
	int fd = tcp(0), before[COUNT];
	for (int index = 0; index < COUNT; index++) {
		set_option(fd, options[index][0], options[index][1], options[index][2]);
		before[index] = get_option(fd, options[index][0], options[index][1]);
	}
	CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 0, 20000 }, sizeof(struct timeval)) == 0);
	CHECK(connect_to(fd, partner(ECHO_PORT)) == 0);
	ON_LANE(fd);
	for (int index = 0; index < COUNT; index++)
		CHECK(get_option(fd, options[index][0], options[index][1]) == before[index]);
	FAILS(read(fd, &(char){ 0 }, 1), EAGAIN);
}

CASE(an_option_that_cannot_follow_means_the_overlay)
{
	int fd = tcp(0);
	CHECK(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "eth0", 4) == 0);
	CHECK(connect_to(fd, partner(ECHO_PORT)) == 0);
	ON_OVERLAY(fd);
}

CASE(a_socket_with_an_owner_keeps_it)
{
	int fd = tcp(0);
	CHECK(fcntl(fd, F_SETOWN, getpid()) == 0 && connect_to(fd, partner(ECHO_PORT)) == 0);
	CHECK(fcntl(fd, F_GETOWN) == getpid());
	ON_OVERLAY(fd);
}

// With large-file support, glibc's fcntl is fcntl64.
CASE(copies_made_before_connect_are_connected_too)
{
	int fds[] = { tcp(0), tcp(0), tcp(0), tcp(0), tcp(0) };
	int copies[] = { dup(fds[0]), dup2(fds[1], 50), dup3(fds[2], 51, 0), fcntl(fds[3], F_DUPFD, 0),
			 syscall(SYS_dup, fds[4]) };
	for (int index = 0; index < 5; index++) {
		CHECK(connect_to(fds[index], partner(ECHO_PORT)) == 0);
		ON_OVERLAY(copies[index]);
	}
}

CASE(a_socket_shared_past_the_shim_is_connected_for_every_holder)
{
	int copied = tcp(0), copy = raw_syscall(SYS_dup, copied, 0, 0, 0);
	CHECK(connect_to(copied, partner(ECHO_PORT)) == 0);
	ON_OVERLAY(copy);

	int watched = tcp(0), epoll = epoll_create1(0);
	struct epoll_event event = { .events = EPOLLOUT, .data.u64 = WATCH_DATA };
	CHECK(raw_syscall(SYS_epoll_ctl, epoll, EPOLL_CTL_ADD, watched, (long)&event) == 0);
	CHECK(connect_to(watched, partner(ECHO_PORT)) == 0 && next_events(epoll, 0) == EPOLLOUT);

	int sent = tcp(0), ends[2];
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(int))];
	} rights = { .header = { .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct msghdr message = { .msg_control = &rights, .msg_controllen = sizeof(rights) };
	memcpy(CMSG_DATA(&rights.header), &sent, sizeof(sent));
	CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) == 0 && sendmsg(ends[0], &message, 0) == 0);
	CHECK(connect_to(sent, partner(ECHO_PORT)) == 0 && recvmsg(ends[1], &message, 0) == 0);
	memcpy(&copy, CMSG_DATA(&rights.header), sizeof(copy));
	ON_OVERLAY(copy);
}

CASE(options_set_past_the_shim_survive_connect)
{
	static const int options[][3] = {
		{ IPPROTO_TCP, TCP_NODELAY, 1 }, { IPPROTO_TCP, TCP_KEEPIDLE, 77 }, { IPPROTO_TCP, TCP_USER_TIMEOUT, 9000 },
		{ SOL_SOCKET, SO_KEEPALIVE, 1 }, { SOL_SOCKET, SO_RCVBUF, 40000 },  { SOL_SOCKET, SO_PRIORITY, 3 },
		{ IPPROTO_IP, IP_TTL, 9 },       { SOL_SOCKET, SO_OOBINLINE, 1 },
	};
	for (size_t index = 0; index < sizeof(options) / sizeof(*options); index++) {
		const int *option = options[index];
		int fd = tcp(0);
		set_option(fd, SOL_SOCKET, SO_BROADCAST, 1);
		CHECK(raw_setsockopt(fd, option[0], option[1], &option[2], sizeof(int)) == 0);
		int before = get_option(fd, option[0], option[1]);
		CHECK(connect_to(fd, partner(ECHO_PORT)) == 0 && get_option(fd, option[0], option[1]) == before);
	}
	int fd = tcp(0);
	CHECK(raw_setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 0, 20000 }, sizeof(struct timeval)) == 0);
	CHECK(connect_to(fd, partner(ECHO_PORT)) == 0);
	FAILS(read(fd, &(char){ 0 }, 1), EAGAIN);
}

CASE(connect_through_syscall)
{
	struct address echo = partner(ECHO_PORT);
	int fd = syscall(SYS_socket, family, SOCK_STREAM, 0);
	CHECK(syscall(SYS_connect, fd, &echo.any, echo.length) == 0);
	ON_LANE(fd);
	FAILS(syscall(SYS_connect, fd, &echo.any, echo.length), EISCONN);
	FAILS(syscall(SYS_fchdir, -1), EBADF);
}

CASE(bad_arguments_get_the_kernels_errors)
{
	struct address echo = partner(ECHO_PORT);
	FAILS(connect(tcp(0), NULL, echo.length), EFAULT);
	FAILS(connect(tcp(0), &echo.any, 8), EINVAL);
	FAILS(connect(tcp(0), &echo.any, 4096), EINVAL);
	FAILS(connect(-1, &echo.any, echo.length), EBADF);
	FAILS(connect(open("/dev/null", O_RDONLY), &echo.any, echo.length), ENOTSOCK);
	FAILS(accept(tcp(0), NULL, NULL), EINVAL);
	FAILS(syscall(SYS_accept4, listener(0), NULL, NULL, -1), EINVAL);
	FAILS(epoll_ctl(epoll_create1(0), EPOLL_CTL_ADD, tcp(0), NULL), EFAULT);
	FAILS(close(1 << 30), EBADF);
}

CASE(half_close_sendfile_and_splice)
{
	int fd = dial(), file = memfd_create("file", 0), ends[2];
	char back[5] = "";
	ON_LANE(fd);
	CHECK(write(file, "lane", 4) == 4 && sendfile(fd, file, &(off_t){ 0 }, 4) == 4);
	CHECK(shutdown(fd, SHUT_WR) == 0 && pipe(ends) == 0);
	CHECK(splice(fd, NULL, ends[1], NULL, 4, 0) == 4 && read(ends[0], back, 4) == 4 && !strcmp(back, "lane"));
	CHECK(read(fd, back, 1) == 0);
}

CASE(a_peer_that_closes_with_zero_linger_resets)
{
	int fd = dial();
	ON_LANE(fd);
	CHECK(write(fd, "!", 1) == 1);
	FAILS(read(fd, &(char){ 0 }, 1), ECONNRESET);
}
