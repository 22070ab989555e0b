// Ways of listening and accepting.
#include "support.h"

#include <stdatomic.h>
#include <sys/select.h>

#define PROTOCOL_MPTCP 262

// Long enough for the keeper to have rung, had it anything to ring for.
enum { QUIET_MS = 100 };

static void accepts_when_readable(int fd)
{
	invite_to(fd);
	CHECK(ready(fd, POLLIN, TIMEOUT_MS));
	int connection = take(fd);
	ON_LANE(connection);
}

CASE(epoll_accepts_directly)
{
	static const unsigned modes[] = { 0, EPOLLET, EPOLLEXCLUSIVE };
	for (int mode = 0; mode < 3; mode++) {
		int fd = listener(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN | modes[mode]);
		accepts_directly(epoll, fd);
		FAILS(accept(fd, NULL, NULL), EAGAIN);
		CHECK(!next_events(epoll, 0));
	}
}

CASE(poll_select_and_blocking_accept)
{
	int fd = listener(0);
	accepts_when_readable(fd);

	fd_set readable;
	FD_ZERO(&readable);
	FD_SET(fd, &readable);
	invite_to(fd);
	CHECK(select(fd + 1, &readable, NULL, NULL, NULL) == 1);
	int connection = take(fd);
	ON_LANE(connection);

	invite_to(fd);
	connection = accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
	CHECK(fcntl(connection, F_GETFD) == FD_CLOEXEC && fcntl(connection, F_GETFL) & O_NONBLOCK);
	ON_LANE(connection);
}

// As nginx and Node's cluster workers do.
CASE(listen_twice)
{
	int fd = listener(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN);
	CHECK(listen(fd, 511) == 0 && listen(dup(fd), 511) == 0);
	accepts_directly(epoll, fd);
}

CASE(epoll_before_listen)
{
	int fd = tcp(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN);
	accepts_directly(epoll, listen_on(fd, wildcard(0)));
}

CASE(one_descriptor_waits_and_its_copy_accepts)
{
	int fd = listener(SOCK_NONBLOCK);
	accepts_directly(watch(fd, EPOLLIN), dup(fd));
}

// As Node does, through io_uring.
CASE(epoll_registration_that_bypasses_libc)
{
	int fd = listener(SOCK_NONBLOCK), epoll = epoll_create1(0);
	struct epoll_event event = { EPOLLIN, { .u64 = WATCH_DATA } };
	CHECK(raw_syscall(SYS_epoll_ctl, epoll, EPOLL_CTL_ADD, fd, (long)&event) == 0);
	invite_to(fd);
	CHECK(next_events(epoll, TIMEOUT_MS) == EPOLLIN);
	int connection = syscall(SYS_accept4, fd, NULL, NULL, 0);
	ON_LANE(connection);
}

// As Go does, even when linked with libc.
CASE(a_dual_stack_mptcp_listener_that_bypasses_libc)
{
	int fd = raw_syscall(SYS_socket, AF_INET6, SOCK_STREAM, PROTOCOL_MPTCP, 0);
	if (fd < 0)
		fd = raw_syscall(SYS_socket, AF_INET6, SOCK_STREAM, 0, 0);
	CHECK(raw_syscall(SYS_listen, fd, 16, 0, 0) == 0);
	invite_to(fd);
	int connection = raw_syscall(SYS_accept4, fd, 0, 0, 0);
	CHECK(echoes(connection) && same_host(peer_address(connection), partner(0)));
	// From here on the shim knows of it.
	for (int round = 0; round < 2; round++) {
		invite_to(fd);
		CHECK(echoes(take(fd)));
	}
}

CASE(a_connection_that_no_shim_accepts_is_served_and_shows_its_client)
{
	int fd = listener(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN);
	accepts_directly(epoll, fd);
	invite_to(fd);
	CHECK(ready(fd, POLLIN, TIMEOUT_MS));
	int connection = raw_syscall(SYS_accept4, fd, 0, 0, 0);
	CHECK(echoes(connection) && same_host(peer_address(connection), partner(0)));
}

CASE(one_shot_fires_once)
{
	int fd = listener(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN);
	struct epoll_event once = { EPOLLIN | EPOLLONESHOT, { .u64 = WATCH_DATA } };
	CHECK(epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &once) == 0);
	invite_to(fd);
	CHECK(connect_to(tcp(0), loopback(port_of(local_address(fd)))) == 0);
	CHECK(next_events(epoll, TIMEOUT_MS) == EPOLLIN && !next_events(epoll, QUIET_MS));
	CHECK(epoll_ctl(epoll, EPOLL_CTL_MOD, fd, &once) == 0 && next_events(epoll, TIMEOUT_MS) == EPOLLIN);
}

static void stays_quiet_after(void (*end)(int fd, int epoll))
{
	int fd = listener(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN);
	accepts_directly(epoll, fd);
	invite_to(fd);
	end(fd, epoll);
	CHECK(!next_events(epoll, QUIET_MS));
}

static void by_close(int fd, int epoll)
{
	CHECK(close(fd) == 0);
}

// As Java does.
static void by_dup2(int fd, int epoll)
{
	CHECK(dup2(open("/dev/null", O_RDONLY), fd) == fd);
}

static void by_close_range(int fd, int epoll)
{
	CHECK(syscall(SYS_close_range, fd, fd, 0) == 0);
}

static void by_removal(int fd, int epoll)
{
	CHECK(epoll_ctl(epoll, EPOLL_CTL_DEL, fd, NULL) == 0);
}

CASE(no_event_follows_the_end_of_a_listener)
{
	stays_quiet_after(by_close);
	stays_quiet_after(by_dup2);
	stays_quiet_after(by_close_range);
	stays_quiet_after(by_removal);
}

static void refuses_once_ended(bool by_shutdown)
{
	int port = 0;
	for (int round = 0; round < 3; round++) {
		int fd = tcp(SOCK_NONBLOCK);
		set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
		port = port_of(local_address(listen_on(fd, wildcard(port))));
		int epoll = watch(fd, EPOLLIN);
		invite_to(fd);
		CHECK(next_events(epoll, TIMEOUT_MS) == EPOLLIN && echoes(take(fd)));
		CHECK((by_shutdown ? shutdown(fd, SHUT_RD) : close(fd)) == 0);
		CHECK(invite(port) == ECONNREFUSED);
	}
}

CASE(a_closed_listener_refuses_and_its_successor_answers_at_once)
{
	refuses_once_ended(false);
}

CASE(a_listener_that_is_shut_down_refuses)
{
	refuses_once_ended(true);
}

CASE(listeners_bound_to_one_address)
{
	accepts_when_readable(listen_on(tcp(0), with_port(local_address(dial()), 0)));
	CHECK(invite(port_of(local_address(listen_on(tcp(0), loopback(0))))) == ECONNREFUSED);
}

CASE(a_dual_stack_listener_shows_mapped_addresses)
{
	int fd = socket(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK, 0), strict = socket(AF_INET6, SOCK_STREAM, 0);
	CHECK(listen(fd, 16) == 0);
	accepts_when_readable(fd);
	accepts_directly(watch(fd, EPOLLIN), fd);
	set_option(strict, IPPROTO_IPV6, IPV6_V6ONLY, 1);
	CHECK(listen(strict, 16) == 0);
	CHECK(invite(port_of(local_address(strict))) == (family == AF_INET ? ECONNREFUSED : 0));
}

CASE(reuseport_listeners_share_connections)
{
	struct pollfd fds[2];
	int port = 0, taken[2] = { 0 };
	for (int index = 0; index < 2; index++) {
		fds[index] = (struct pollfd){ tcp(0), POLLIN, 0 };
		set_option(fds[index].fd, SOL_SOCKET, SO_REUSEPORT, 1);
		port = port_of(local_address(listen_on(fds[index].fd, wildcard(port))));
	}
	for (int round = 0; round < 60 && !(taken[0] && taken[1]); round++) {
		CHECK(invite(port) == 0 && poll(fds, 2, TIMEOUT_MS) == 1);
		int index = fds[1].revents != 0, connection = take(fds[index].fd);
		ON_LANE(connection);
		taken[index]++;
	}
	CHECK(taken[0] && taken[1]);
	close(fds[0].fd);
	for (int round = 0; round < 6; round++)
		accepts_when_readable(fds[1].fd);
}

CASE(connections_inherit_the_listeners_options)
{
	for (int direct = 0; direct < 2; direct++) {
		int fd = tcp(SOCK_NONBLOCK);
		set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
		set_option(fd, SOL_SOCKET, SO_RCVBUF, 30000);
		set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
		int waiter = direct ? watch(listen_on(fd, wildcard(0)), EPOLLIN) : listen_on(fd, wildcard(0));
		set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 77);
		set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 0);
		invite_to(fd);
		CHECK(ready(waiter, POLLIN, TIMEOUT_MS));
		int connection = take(fd);
		ON_LANE(connection);
		CHECK(get_option(connection, IPPROTO_TCP, TCP_NODELAY));
		CHECK(get_option(connection, SOL_SOCKET, SO_RCVBUF) == 60000);
		CHECK(get_option(connection, IPPROTO_TCP, TCP_KEEPIDLE) == 77);
		CHECK(!get_option(connection, SOL_SOCKET, SO_KEEPALIVE));
	}
}

// The partner sends nothing, so the kernel gives up deferring after a second.
CASE(defer_accept_with_a_silent_client)
{
	int fd = tcp(0);
	set_option(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, 1);
	accepts_when_readable(listen_on(fd, wildcard(0)));
}

CASE(neither_path_starves_the_other)
{
	int fd = listener(SOCK_NONBLOCK), from_partner = 0;
	watch(fd, EPOLLIN);
	for (int round = 0; round < 4; round++) {
		CHECK(connect_to(tcp(0), loopback(port_of(local_address(fd)))) == 0);
		invite_to(fd);
	}
	for (int round = 0; round < 4; round++)
		from_partner += same_host(peer_address(accept(fd, NULL, NULL)), partner(0));
	PATH(from_partner == 2);
}

// As Apache's prefork does.
CASE(several_workers_in_blocking_accept)
{
	int fd = listener(0);
	pid_t workers[4];
	for (int index = 0; index < 4; index++) {
		if ((workers[index] = spawn()) == 0) {
			int connection = take(fd);
			ON_LANE(connection);
			_exit(0);
		}
	}
	for (int index = 0; index < 4; index++)
		invite_to(fd);
	for (int index = 0; index < 4; index++)
		join(workers[index]);
}

static atomic_int signals;

static void count_signal(int number)
{
	signals++;
}

static void *accept_for_errno(void *listener)
{
	return (void *)(long)(accept((long)listener, NULL, NULL) < 0 ? errno : 0);
}

CASE(blocking_accept_restarts_is_interrupted_and_is_cancelled)
{
	long fd = listener(0);
	pthread_t thread;
	void *result;

	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count_signal, .sa_flags = SA_RESTART }, NULL);
	pthread_create(&thread, NULL, accept_for_errno, (void *)fd);
	while (signals < 20)
		pthread_kill(thread, SIGUSR1), usleep(500);
	invite_to(fd);
	CHECK(pthread_join(thread, &result) == 0 && result == 0);

	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = count_signal }, NULL);
	pthread_create(&thread, NULL, accept_for_errno, (void *)fd);
	while (pthread_tryjoin_np(thread, &result))
		pthread_kill(thread, SIGUSR1), usleep(500);
	CHECK((long)result == EINTR);

	pthread_create(&thread, NULL, accept_for_errno, (void *)fd);
	CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
}
