// Descriptors, children and signals.
#include "support.h"

#include <limits.h>

enum { INHERITED = 20, HIGHEST_HIDDEN = 1100 };

static void dials_on_lane(void)
{
	int fd = dial();
	ON_LANE(fd);
	close(fd);
}

SEQUEL(serve_inherited_listener)
{
	accepts_directly(watch(INHERITED, EPOLLIN), INHERITED);
}

CASE(a_listener_inherited_over_exec)
{
	dup2(listener(SOCK_NONBLOCK | SOCK_CLOEXEC), INHERITED);
	exec_sequel("serve_inherited_listener");
}

SEQUEL(serve_without_the_shim)
{
	invite_to(INHERITED);
	CHECK(echoes(take(INHERITED)));
}

// As nginx's binary upgrade does.
CASE(a_listener_inherited_with_a_scrubbed_environment)
{
	dup2(listener(0), INHERITED);
	unsetenv("LD_PRELOAD");
	exec_sequel("serve_without_the_shim");
}

SEQUEL(use_inherited_connection)
{
	ON_LANE(INHERITED);
	CHECK(same_host(peer_address(INHERITED), partner(0)) && port_of(peer_address(INHERITED)) == ECHO_PORT);
}

CASE(a_connection_keeps_its_addresses_without_the_shim)
{
	dup2(dial(), INHERITED);
	unsetenv("LD_PRELOAD");
	exec_sequel("use_inherited_connection");
}

// As HAProxy's reload does.
CASE(a_listener_received_from_another_process)
{
	int channel[2], fd;
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(fd))];
	} control = { .header = { .cmsg_len = CMSG_LEN(sizeof(fd)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS } };
	struct msghdr message = { .msg_control = &control, .msg_controllen = sizeof(control) };
	CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, channel) == 0);
	pid_t child = spawn();
	if (child == 0) {
		fd = listener(SOCK_NONBLOCK);
		memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
		_exit(sendmsg(channel[0], &message, 0) != 0);
	}
	join(child);
	CHECK(recvmsg(channel[1], &message, 0) == 0);
	memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
	accepts_directly(watch(fd, EPOLLIN), fd);
}

// As memcached does.
CASE(the_descriptor_limit_is_lowered)
{
	int before = listener(SOCK_NONBLOCK);
	dials_on_lane();
	set_descriptor_limit(300);
	int after = listener(SOCK_NONBLOCK);
	accepts_directly(watch(before, EPOLLIN), before);
	accepts_directly(watch(after, EPOLLIN), after);
}

CASE(the_last_free_descriptor_is_enough)
{
	int fd = listener(0), last = -1;
	invite_to(fd);
	set_descriptor_limit(32);
	for (int filler; (filler = dup(STDIN_FILENO)) >= 0;)
		last = filler;
	FAILS(accept(fd, NULL, NULL), EMFILE);
	for (int spare = 0; spare < 2; spare++) {
		close(last - spare);
		int connection = dial();
		CHECK(echoes(connection) && close(connection) == 0);
		if (spare)
			invite_to(fd);
		connection = take(fd);
		CHECK(echoes(connection) && close(connection) == 0);
	}

	// The first doorbell went unclaimed, which takes the listener off the lane only for a moment.
	set_descriptor_limit(64);
	bool is_back = !lane;
	for (int attempt = 0; attempt < 8 && !is_back; attempt++) {
		usleep(700 * 1000);
		invite_to(fd);
		int connection = take(fd);
		is_back = is_host_socket(connection);
		close(connection);
	}
	CHECK(is_back);
}

CASE(the_program_gets_the_lowest_descriptors)
{
	CHECK(close(STDIN_FILENO) == 0 && close(STDOUT_FILENO) == 0);
	int fd = listener(SOCK_NONBLOCK);
	dials_on_lane();
	CHECK(fd == STDIN_FILENO && dup(fd) == STDOUT_FILENO && dup(fd) == 3 && dup(fd) == 4);
}

static void survives_losing_hidden_descriptors(bool behind_libc)
{
	int fd = listener(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN), bystander[2];
	accepts_directly(epoll, fd);
	CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, bystander) == 0 && write(bystander[1], "x", 1) == 1);
	int first = bystander[1] + 1;
	CHECK((behind_libc ? raw_syscall(SYS_close_range, first, INT_MAX, 0, 0) :
			     syscall(SYS_close_range, first, INT_MAX, 0)) == 0);
	for (int number = first + 8; number < HIGHEST_HIDDEN; number++)
		raw_syscall(SYS_dup3, bystander[0], number, 0, 0);

	dials_on_lane();
	invite_to(fd);
	int connection;
	while (CHECK(next_events(epoll, TIMEOUT_MS) == EPOLLIN), (connection = accept(fd, NULL, NULL)) < 0)
		CHECK(errno == EAGAIN);
	ON_LANE(connection);
	close(fd);
	CHECK(ready(bystander[0], POLLIN, 0) && !ready(bystander[1], POLLIN, 0));
	for (int number = first + 8; number < HIGHEST_HIDDEN; number++)
		CHECK(cookie(number) == cookie(bystander[0]));
}

CASE(close_range_takes_hidden_descriptors_and_their_numbers_are_reused)
{
	set_descriptor_limit(2 * HIGHEST_HIDDEN);
	survives_losing_hidden_descriptors(false);
}

CASE(hidden_descriptors_are_closed_behind_libc)
{
	set_descriptor_limit(2 * HIGHEST_HIDDEN);
	survives_losing_hidden_descriptors(true);
}

CASE(a_number_reused_behind_libc_is_not_swapped)
{
	int fd = tcp(0), datagrams = socket(family, SOCK_DGRAM, 0);
	CHECK(raw_syscall(SYS_dup3, datagrams, fd, 0, 0) == fd && connect_to(fd, partner(ECHO_PORT)) == 0);
	CHECK(cookie(fd) == cookie(datagrams));
}

// The vfork child is Python's subprocess.
CASE(children_that_close_everything_leave_the_parent_alone)
{
	int fd = listener(SOCK_NONBLOCK), epoll = watch(fd, EPOLLIN);
	pid_t child = vfork();
	if (child == 0)
		_exit(close(fd) || syscall(SYS_close_range, 3, INT_MAX, 0));
	join(child);
	if ((child = spawn()) == 0)
		_exit(close(fd));
	join(child);
	accepts_directly(epoll, fd);
}

CASE(a_socket_made_before_fork_is_connected_for_both)
{
	int fd = tcp(0);
	pid_t child = spawn();
	if (child == 0)
		_exit(connect_to(fd, partner(ECHO_PORT)));
	join(child);
	ON_OVERLAY(fd);
}

static void *dial_repeatedly(void *unused)
{
	for (int round = 0; round < 40; round++)
		dials_on_lane();
	return NULL;
}

// A shared spare would fail its second connect, or mix up the echoes.
CASE(children_of_a_threaded_program_get_spares_of_their_own)
{
	pthread_t thread;
	pid_t children[3];
	dials_on_lane();
	pthread_create(&thread, NULL, dial_repeatedly, NULL);
	for (int index = 0; index < 3; index++)
		if ((children[index] = spawn()) == 0)
			_exit(dial_repeatedly(NULL) != NULL);
	pthread_join(thread, NULL);
	for (int index = 0; index < 3; index++)
		join(children[index]);
}

static int handler_fd;

static void do_nothing(int number)
{
}

static void connect_and_listen(int number)
{
	handler_fd = dial();
	listener(0);
}

CASE(hooks_run_in_a_signal_handler_on_a_small_stack)
{
	static char stack[1 << 16];
	memset(stack, 1, sizeof(stack));
	CHECK(sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) }, NULL) == 0);
	size_t unused[2];
	void (*handlers[])(int) = { do_nothing, connect_and_listen };
	for (int index = 0; index < 2; index++) {
		sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = handlers[index], .sa_flags = SA_ONSTACK }, NULL);
		raise(SIGUSR1);
		for (unused[index] = 0; stack[unused[index]] == 1;)
			unused[index]++;
	}
	ON_LANE(handler_fd);
	// Beyond the kernel's own signal frame.
	CHECK(unused[0] - unused[1] < 3072);
}

CASE(a_process_that_drops_root_stays_on_the_lane)
{
	CHECK(setuid(65534) == 0);
	int fd = listener(SOCK_NONBLOCK);
	accepts_directly(watch(fd, EPOLLIN), fd);
	dials_on_lane();
}

static void *wait_for_lock(void *file)
{
	fcntl(*(int *)file, F_OFD_SETLKW, &(struct flock){ .l_type = F_WRLCK });
	return NULL;
}

CASE(a_wait_for_a_lock_is_cancelled)
{
	int holder = open("/tmp/lock", O_RDWR | O_CREAT, 0600), waiter = open("/tmp/lock", O_RDWR);
	CHECK(fcntl(holder, F_OFD_SETLK, &(struct flock){ .l_type = F_WRLCK }) == 0);
	pthread_t thread;
	void *result;
	CHECK(pthread_create(&thread, NULL, wait_for_lock, &waiter) == 0);
#ifdef __GLIBC__
	CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
#else
	// musl makes only F_SETLKW a cancellation point.
	CHECK(close(holder) == 0 && pthread_join(thread, &result) == 0);
#endif
}
