/* Preloaded into a process, it makes that process's n-th change to a file go wrong. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <unistd.h>

enum { OFF, ERROR, FULL, KILL };

int fault_kind;      /* Set through ctypes. */
int fault_countdown; /* The calls that still succeed. Below zero, the fault has struck. */

/* Returns the errno for this call, or 0. An error strikes once; a full disk stays full. */
static int strike(int takes_room) {
    if (fault_kind == OFF) return 0;
    int left = fault_countdown--;
    if (fault_kind == KILL && left == 0) raise(SIGKILL);
    if (fault_kind == ERROR && left == 0) return EIO;
    return fault_kind == FULL && left <= 0 && takes_room ? ENOSPC : 0;
}

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define WRAP(type, name, takes_room, parameters, arguments) \
    type name parameters {                                  \
        int error = strike(takes_room);                     \
        return error ? (errno = error, -1) : REAL(name) arguments; \
    }

WRAP(ssize_t, write, fd > 2, (int fd, const void *data, size_t n), (fd, data, n))
WRAP(ssize_t, pwrite64, 1, (int fd, const void *data, size_t n, off64_t at), (fd, data, n, at))
WRAP(int, fsync, 1, (int fd), (fd))
WRAP(int, fdatasync, 1, (int fd), (fd))
WRAP(int, ftruncate64, 0, (int fd, off64_t n), (fd, n))
WRAP(int, rename, 0, (const char *old, const char *new), (old, new))
WRAP(int, mkdir, 1, (const char *path, mode_t mode), (path, mode))
WRAP(int, rmdir, 0, (const char *path), (path))
WRAP(int, unlink, 0, (const char *path), (path))
WRAP(int, unlinkat, 0, (int at, const char *path, int flags), (at, path, flags))

int posix_fallocate64(int fd, off64_t at, off64_t n) {
    int error = strike(1);
    return error ? error : REAL(posix_fallocate64)(fd, at, n);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    int error = flags & O_CREAT ? strike(access(path, F_OK) != 0) : 0;
    return error ? (errno = error, -1) : REAL(open64)(path, flags, mode);
}
