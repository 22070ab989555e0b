// A library that a pod preloads by itself. It wraps `connect` and `close`, and uses sockets while loading,
// which is before the shim's constructor when it comes second in LD_PRELOAD.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int connect(int fd, const struct sockaddr *address, socklen_t length)
{
	int (*next)(int, const struct sockaddr *, socklen_t) = dlsym(RTLD_NEXT, "connect");
	if (getenv("PARTNER") && write(STDOUT_FILENO, "wrapped\n", 8) != 8)
		abort();
	return next(fd, address, length);
}

// The shim hooks `syscall` too, and must not call back here.
int close(int fd)
{
	return syscall(SYS_close, fd);
}

__attribute__((constructor)) static void use_sockets_early(void)
{
	int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), copy = dup(fd);
	if (listen(fd, 1) || accept(fd, NULL, NULL) != -1 || dup2(fd, copy) != copy || close(copy) || close(fd))
		abort();
}
