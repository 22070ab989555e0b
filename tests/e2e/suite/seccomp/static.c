// A statically linked program that is hard on whoever answers its calls. See main for its verbs.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

#define ROUNDS 2000
#define STATUS_WHEN_TERMINATED 42

#define CHECK(condition)                   \
	do {                               \
		if (!(condition)) {        \
			perror(#condition); \
			exit(1);           \
		}                          \
	} while (0)

static void do_nothing(int signal)
{
	(void)signal;
}

static void handle(int signal, int flags)
{
	CHECK(!sigaction(signal, &(struct sigaction){ .sa_handler = do_nothing, .sa_flags = flags }, NULL));
}

static void start_storm(void)
{
	handle(SIGALRM, SA_RESTART);
	CHECK(!setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200 }, { 0, 200 } }, NULL));
}

static struct addrinfo *resolve(const char *host)
{
	struct addrinfo *found;
	CHECK(!getaddrinfo(host, "80", &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &found));
	return found;
}

// What a process inherits.
static void describe(char **arguments)
{
	printf("pid %d\n", getpid());
	while (*arguments)
		printf("argument '%s'\n", *arguments++);
	for (int fd = 0; fd < 64; fd++)
		if (fcntl(fd, F_GETFD) >= 0)
			printf("descriptor %d\n", fd);
	char line[256];
	for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof(line), status);)
		if (!strncmp(line, "SigBlk", 6) || !strncmp(line, "SigIgn", 6) || !strncmp(line, "Threads", 7))
			fputs(line, stdout);
	fflush(stdout);
}

// Echoes to one client at a time, until SIGTERM interrupts accept.
static int serve(struct addrinfo *own)
{
	handle(SIGTERM, 0);
	int listener = socket(own->ai_family, SOCK_STREAM, 0), client;
	CHECK(!bind(listener, own->ai_addr, own->ai_addrlen) && !listen(listener, 64));
	while ((client = accept(listener, NULL, NULL)) >= 0) {
		char bytes[4096];
		for (ssize_t length; (length = read(client, bytes, sizeof(bytes))) > 0;)
			send(client, bytes, length, MSG_NOSIGNAL);
		close(client);
	}
	CHECK(errno == EINTR);
	return STATUS_WHEN_TERMINATED;
}

static void exchange(int fd)
{
	char byte = 0;
	CHECK(write(fd, "x", 1) == 1 && read(fd, &byte, 1) == 1 && byte == 'x');
}

static int dial(struct addrinfo *server, bool blocking)
{
	int fd = socket(server->ai_family, SOCK_STREAM | (blocking ? 0 : SOCK_NONBLOCK), 0);
	CHECK(!connect(fd, server->ai_addr, server->ai_addrlen) || (!blocking && errno == EINPROGRESS));
	CHECK(fcntl(fd, F_GETFD) == 0 && !(fcntl(fd, F_GETFL) & O_NONBLOCK) == blocking);
	CHECK(!fcntl(fd, F_SETFL, 0));
	exchange(fd);
	return fd;
}

static struct sockaddr_storage shifting;

static void *rewrite(void *both)
{
	for (unsigned turn = 0;; turn++) {
		struct addrinfo *next = ((struct addrinfo **)both)[turn % 2];
		memcpy(&shifting, next->ai_addr, next->ai_addrlen);
		__asm__ volatile("" ::: "memory");
	}
	return NULL;
}

// Prints how many connects completed.
static void race(struct addrinfo *allowed, struct addrinfo *forbidden)
{
	static struct addrinfo *both[2];
	pthread_t thread;
	both[0] = allowed, both[1] = forbidden;
	CHECK(!pthread_create(&thread, NULL, rewrite, both));
	int completed = 0;
	for (int round = 0; round < ROUNDS; round++) {
		struct pollfd entry = { socket(allowed->ai_family, SOCK_STREAM | SOCK_NONBLOCK, 0), POLLOUT, 0 };
		connect(entry.fd, (struct sockaddr *)&shifting, allowed->ai_addrlen);
		completed += poll(&entry, 1, 1) == 1 && entry.revents == POLLOUT;
		close(entry.fd);
	}
	printf("%d", completed);
}

int main(int count, char **words)
{
	CHECK(count >= 3);
	const char *verb = words[1];
	struct addrinfo *address = resolve(words[2]);
	if (strstr(verb, "-in-a-storm"))
		start_storm();

	if (!strncmp(verb, "serve", 5)) {
		describe(words);
		return serve(address);
	} else if (!strcmp(verb, "dial-in-a-storm")) {
		for (int round = 0; round < ROUNDS; round++)
			close(dial(address, round % 2));
	} else if (!strcmp(verb, "hold")) {
		CHECK(read(dial(address, true), &(char){ 0 }, 1) < 0);
	} else {
		race(address, resolve(words[3]));
	}
	return 0;
}
