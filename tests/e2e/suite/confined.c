// Greets each client, under a seccomp filter that kills it for any call but its own. With a second argument, it installs
// the filter as libseccomp does.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define ALLOW(call) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)

int main(int count, char **arguments)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ALLOW(accept), ALLOW(write), ALLOW(close),
		BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog filter = { sizeof(rules) / sizeof(*rules), rules };
	struct sockaddr_in any = { AF_INET, htons(atoi(arguments[1])) };
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	if (bind(listener, (void *)&any, sizeof(any)) || listen(listener, 64) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    (count > 2 ? syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter) :
			 prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)))
		return 1;
	for (;;) {
		int client = accept(listener, NULL, NULL);
		if (write(client, "hello\n", 6) != 6 || close(client))
			return 1;
	}
}
