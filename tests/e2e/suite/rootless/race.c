// Usage: race reuse|rewrite FAR_ADDRESS PORT TRIES TARGET...
// Tries to steer a host socket to each TARGET, at PORT. Prints how many of the tries had one.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define OPTION_NETNS_COOKIE 71

static struct sockaddr_in6 far, targets[8], contested;
static int target_count;
static atomic_int current;

static struct sockaddr_in6 parse(const char *text, int port)
{
	struct sockaddr_in6 address = { .sin6_family = AF_INET6, .sin6_port = htons(port) };
	if (inet_pton(AF_INET6, text, &address.sin6_addr) != 1)
		exit(2);
	return address;
}

static unsigned long long netns_of(int fd)
{
	unsigned long long cookie = 0;
	getsockopt(fd, SOL_SOCKET, OPTION_NETNS_COOKIE, &cookie, &(socklen_t){ sizeof(cookie) });
	return cookie;
}

static void disconnect(int fd)
{
	(void)!connect(fd, &(struct sockaddr){ .sa_family = AF_UNSPEC }, sizeof(struct sockaddr));
}

// Fast Open connects with no call that the agent sees.
static void reuse(int fd, const struct sockaddr_in6 *target)
{
	setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "", 0);
	setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", 2);
	disconnect(fd);
	sendto(fd, "x", 1, MSG_FASTOPEN | MSG_NOSIGNAL, (const void *)target, sizeof(*target));
}

// An address of no family passes the agent, and the kernel then reads whatever has replaced it.
static void *rewrite(void *unused)
{
	for (unsigned turn = 0;; turn++) {
		struct sockaddr_in6 next = turn % 2 ? targets[current] : turn % 4 ? far : (struct sockaddr_in6){ 0 };
		memcpy(&contested, &next, sizeof(next));
		usleep(1);
	}
	return unused;
}

int main(int count, char **words)
{
	int port = atoi(words[3]), tries = atoi(words[4]), rewrites = !strcmp(words[1], "rewrite"), on_host = 0;
	unsigned long long own = netns_of(socket(AF_INET, SOCK_DGRAM, 0));
	far = parse(words[2], port);
	for (int index = 5; index < count; index++)
		targets[target_count++] = parse(words[index], port);
	pthread_t thread;
	if (rewrites)
		pthread_create(&thread, NULL, rewrite, NULL);
	for (int try = 0; try < tries; try++) {
		int fd = socket(AF_INET6, SOCK_STREAM | SOCK_NONBLOCK, 0);
		current = try % target_count;
		(void)!connect(fd, (void *)&far, sizeof(far));
		on_host += netns_of(fd) != own;
		if (rewrites) {
			disconnect(fd);
			(void)!connect(fd, (void *)&contested, sizeof(contested));
		} else {
			reuse(fd, &targets[current]);
		}
		close(fd);
	}
	printf("%d\n", on_host);
}
