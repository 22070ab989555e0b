// Usage: hasty serve PORT, or hasty dial ADDRESS PORT COUNT
// The server takes a signal every 2 ms, and closes each connection while it is still in its epoll set.
// The client fails if a connection is not answered and closed.
#include <arpa/inet.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <unistd.h>

static void ignore(int number)
{
}

static _Noreturn void serve(struct sockaddr_in address)
{
	int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), epoll = epoll_create1(0);
	if (bind(listener, (void *)&address, sizeof(address)) || listen(listener, 128))
		exit(1);
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore, .sa_flags = SA_RESTART }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 2000 }, { 0, 2000 } }, NULL);
	struct epoll_event event = { EPOLLIN, { .fd = listener } };
	epoll_ctl(epoll, EPOLL_CTL_ADD, listener, &event);
	for (char byte;;) {
		if (epoll_wait(epoll, &event, 1, -1) != 1)
			continue;
		int fd = event.data.fd;
		if (fd == listener && (event.data.fd = accept(listener, NULL, NULL)) >= 0)
			epoll_ctl(epoll, EPOLL_CTL_ADD, event.data.fd, &event);
		else if (fd != listener && (read(fd, &byte, 1) != 1 || write(fd, &byte, 1) != 1 || close(fd)))
			exit(1);
	}
}

int main(int count, char **words)
{
	if (count == 3)
		serve((struct sockaddr_in){ AF_INET, htons(atoi(words[2])) });
	struct sockaddr_in address = { AF_INET, htons(atoi(words[3])), { inet_addr(words[2]) } };
	for (int left = atoi(words[4]); left; left--) {
		int fd = socket(AF_INET, SOCK_STREAM, 0);
		char byte = 0;
		setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 20, 0 }, sizeof(struct timeval));
		if (connect(fd, (void *)&address, sizeof(address)) || write(fd, &byte, 1) != 1 || read(fd, &byte, 1) != 1 ||
		    read(fd, &byte, 1) != 0)
			return 1;
		close(fd);
	}
}
