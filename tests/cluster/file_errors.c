/* Preloaded, this gives the files under FAULT_DIRECTORY the errors of NFS and Lustre.
 *
 * One operation in FAULT_PERIOD fails with ESTALE or EIO, and a file that a process has found
 * missing stays missing to it for FAULT_CACHE_SECONDS, unless that process creates a file or
 * directory. Each fault appends a letter to FAULT_LOG: S, I, or N for "no such file".
 * Paths that contain a word of FAULT_EXEMPT, which is separated by colons, get no faults.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define CACHE_SIZE 64

static __thread struct { char path[512]; time_t expiry; } missing_files[CACHE_SIZE];
static __thread unsigned next_index, random_state;

static int is_affected(const char *path) {
    const char *directory = getenv("FAULT_DIRECTORY");
    char words[256], *rest = words, *word;
    if (!path || !directory || strncmp(path, directory, strlen(directory))) return 0;
    snprintf(words, sizeof words, "%s", getenv("FAULT_EXEMPT"));
    while ((word = strsep(&rest, ":")))
        if (*word && strstr(path + strlen(directory), word)) return 0;
    return 1;
}

static int report_fault(int number) {
    int log = syscall(SYS_openat, AT_FDCWD, getenv("FAULT_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0666);
    syscall(SYS_write, log, number == ESTALE ? "S" : number == EIO ? "I" : "N", 1);
    syscall(SYS_close, log);
    errno = number;
    return 1;
}

static int should_fail(const char *path) {
    if (!is_affected(path)) return 0;
    random_state += getpid();
    if (rand_r(&random_state) % atoi(getenv("FAULT_PERIOD"))) return 0;
    return report_fault(rand_r(&random_state) % 2 ? ESTALE : EIO);
}

static int should_fail_descriptor(int descriptor) {
    char link[32], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && should_fail(path);
}

static int is_cached_as_missing(const char *path) {
    for (int index = 0; index < CACHE_SIZE; index++)
        if (time(NULL) < missing_files[index].expiry && !strcmp(missing_files[index].path, path))
            return report_fault(ENOENT);
    return 0;
}

/* Cache `path` as missing if `result` is the failure of its lookup, and return `result`. */
static int cache_lookup(const char *path, int result) {
    if (result < 0 && errno == ENOENT && is_affected(path)) {
        unsigned index = next_index++ % CACHE_SIZE;
        snprintf(missing_files[index].path, sizeof missing_files[index].path, "%s", path);
        missing_files[index].expiry = time(NULL) + atoi(getenv("FAULT_CACHE_SECONDS"));
    }
    return result;
}

/* A client knows what it has created itself: `path`, and anything above or below it. */
static void forget_missing(const char *path) {
    for (int index = 0; index < CACHE_SIZE; index++) {
        const char *cached = missing_files[index].path;
        if (!strncmp(cached, path, strlen(path)) || !strncmp(cached, path, strlen(cached)))
            missing_files[index].expiry = 0;
    }
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    if (flags & O_CREAT) forget_missing(path);
    if (should_fail(path) || is_cached_as_missing(path)) return -1;
    return cache_lookup(path, REAL(open64)(path, flags, mode));
}

int stat64(const char *path, struct stat64 *status) {
    if (should_fail(path) || is_cached_as_missing(path)) return -1;
    return cache_lookup(path, REAL(stat64)(path, status));
}

/* The name of `stat64` in programs that were built against glibc before 2.33. */
int __xstat64(int version, const char *path, struct stat64 *status) { return stat64(path, status); }

int mkdir(const char *path, mode_t mode) {
    forget_missing(path);
    return should_fail(path) ? -1 : REAL(mkdir)(path, mode);
}

/* This and `write` fail after taking effect, as when the server's reply is lost. */
int rename(const char *source, const char *target) {
    forget_missing(target);
    int result = REAL(rename)(source, target);
    return result == 0 && should_fail(target) ? -1 : result;
}

ssize_t write(int descriptor, const void *buffer, size_t size) {
    if (!should_fail_descriptor(descriptor)) return REAL(write)(descriptor, buffer, size);
    syscall(SYS_write, descriptor, buffer, size / 2);
    return -1;
}

ssize_t read(int descriptor, void *buffer, size_t size) {
    return should_fail_descriptor(descriptor) ? -1 : REAL(read)(descriptor, buffer, size);
}

int fsync(int descriptor) {
    return should_fail_descriptor(descriptor) ? -1 : REAL(fsync)(descriptor);
}

DIR *opendir(const char *path) { return should_fail(path) ? NULL : REAL(opendir)(path); }
