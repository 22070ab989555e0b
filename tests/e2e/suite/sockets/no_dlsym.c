// Hides the definitions behind the shim, as a glibc before 2.34 does from a program without libdl.

void *dlsym(void *handle, const char *name)
{
	(void)handle, (void)name;
	return 0;
}
