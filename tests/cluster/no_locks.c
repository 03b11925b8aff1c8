/* Preloaded, this makes every file lock fail, as on a Lustre or NFS mount without them. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>

static int refuse(void) { errno = ENOLCK; return -1; }

int flock(int descriptor, int operation) { return refuse(); }

int fcntl64(int descriptor, int command, ...) {
    if (command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW)
        return refuse();
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    return ((int (*)(int, int, void *))dlsym(RTLD_NEXT, "fcntl"))(descriptor, command, argument);
}
