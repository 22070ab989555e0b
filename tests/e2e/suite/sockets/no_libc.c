// A dynamically linked program with no libc, into which the loader still preloads the shim.
#include <sys/syscall.h>

void _start(void)
{
#if defined(__x86_64__)
	__asm__ volatile("syscall" : : "a"(SYS_exit), "D"(42));
#else
	__asm__ volatile("mov x8, %0; mov x0, 42; svc 0" : : "i"(SYS_exit));
#endif
}
