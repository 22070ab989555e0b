// Serves /tmp/body at $HOST, or fetches it 200 times from the host that is named.
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <unistd.h>

static const char HEAD[] = "HTTP/1.0 200 OK\r\n\r\n";
static char buffer[4096];

static int serve(struct addrinfo *address)
{
	int listener = socket(address->ai_family, SOCK_STREAM, 0), body = open("/tmp/body", O_RDONLY);
	if (bind(listener, address->ai_addr, address->ai_addrlen) || listen(listener, 64))
		return 1;
	fork(), fork();
	for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd))
		if (read(fd, buffer, sizeof(buffer)) > 0 && write(fd, HEAD, strlen(HEAD)) > 0)
			sendfile(fd, body, &(off_t){ 0 }, 1 << 20);
	return 1;
}

static int fetch(struct addrinfo *address)
{
	long total = 0;
	for (int round = 0; round < 200; round++) {
		int fd = socket(address->ai_family, SOCK_STREAM, 0);
		if (connect(fd, address->ai_addr, address->ai_addrlen) || write(fd, "GET\r\n\r\n", 7) < 0)
			return 1;
		for (long length; (length = read(fd, buffer, sizeof(buffer))) > 0;)
			total += length;
		total -= strlen(HEAD);
		close(fd);
	}
	return printf("%ld\n", total) < 0;
}

int main(int count, char **arguments)
{
	struct addrinfo *address;
	if (getaddrinfo(count > 1 ? arguments[1] : getenv("HOST"), "80", NULL, &address))
		return 1;
	return count > 1 ? fetch(address) : serve(address);
}
