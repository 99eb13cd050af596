/* Preloaded into a process, this makes one directory behave as a shared file system on a bad day,
 * and moves the wall clock. bed.py changes `struct conditions` while the process runs.
 *
 * It does not see what the C library calls inside itself, such as the write of a full stdio buffer,
 * nor pages of mapped files. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { OPEN = 1, MKDIR = 2, RENAME = 4, SYNC = 8, REMOVE = 16, LOOK = 32, EXEC = 64, DATA = 128 };
enum { TAKES_SPACE = 256, LOCK = 512, CACHED = 1024 /* It can stall, but is not delayed. */ };

struct conditions {
    int32_t delayed, delay_us, stalled, space_error, lock_error, clock_step_s;
    int32_t stall;   /* Numbers the stalls. */
    int32_t waiting; /* Counts the calls that this stall has caught. */
    char node[36];   /* If set, only processes with this argument are stalled. */
};

static struct conditions calm;
static volatile struct conditions *now = &calm;
static char root[PATH_MAX], arguments[8192];
static long root_length, arguments_length, clock_offset_s;

__attribute__((constructor)) static void begin(void) {
    const char *file = getenv("BED_CONDITIONS"), *path = getenv("BED_ROOT");
    const char *offset = getenv("BED_CLOCK_OFFSET");
    clock_offset_s = offset ? atol(offset) : 0;
    int fd = file && path ? syscall(SYS_openat, AT_FDCWD, file, O_RDWR) : -1;
    if (fd < 0) return;
    root_length = snprintf(root, sizeof root, "%s", path);
    now = mmap(NULL, sizeof calm, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    syscall(SYS_close, fd);
    fd = syscall(SYS_openat, AT_FDCWD, "/proc/self/cmdline", O_RDONLY);
    arguments_length = syscall(SYS_read, fd, arguments, sizeof arguments - 1);
    syscall(SYS_close, fd);
}

/* `path` is as for openat. An empty one stands for `fd` itself. */
static int is_inside(int fd, const char *path) {
    char link[64], base[PATH_MAX] = "";
    if (path[0] != '/') {
        snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
        const char *which = fd == AT_FDCWD ? "/proc/thread-self/cwd" : link;
        if (syscall(SYS_readlinkat, AT_FDCWD, which, base, sizeof base - 1) < 0) return 0;
        path = base;
    }
    return !strncmp(path, root, root_length) && (!path[root_length] || path[root_length] == '/');
}

static int is_chosen(void) {
    for (char *word = arguments; word < arguments + arguments_length; word += strlen(word) + 1)
        if (!strcmp(word, (const char *)now->node)) return 1;
    return !now->node[0];
}

static int refusal(int kind) {
    return kind & TAKES_SPACE ? now->space_error : kind & LOCK ? now->lock_error : 0;
}

/* Waits as the conditions say, and returns the error with which the call is to fail, if any. */
static int suffer(int kind, int fd, const char *path) {
    int error = refusal(kind), saved = errno;
    if (!(error || kind & (now->delayed | now->stalled))) return 0;
    if (!is_inside(fd, path ? path : "")) return errno = saved, 0;
    while (kind & now->stalled && is_chosen()) {
        int stall = now->stall;
        __atomic_add_fetch(&now->waiting, 1, __ATOMIC_SEQ_CST);
        while (now->stalled && now->stall == stall) usleep(20000);
    }
    if (kind & now->delayed && !(kind & CACHED)) {
        struct timespec left = {now->delay_us / 1000000, now->delay_us % 1000000 * 1000};
        while (nanosleep(&left, &left)) continue; /* No signal cuts a real wait short. */
    }
    error = refusal(kind); /* The conditions may have changed meanwhile. */
    errno = error ? error : saved;
    return error;
}

#define REAL(name) ({ static void *found; (typeof(&name))(found ?: (found = dlsym(RTLD_NEXT, #name))); })
#define WRAP(type, name, parameters, values, kind, fd, path) \
    type name parameters { return suffer(kind, fd, path) ? (type)-1 : REAL(name) values; }
#define BY_PATH(name, parameters, values, kind) WRAP(int, name, parameters, values, kind, AT_FDCWD, p)
#define BY_FD(type, name, parameters, values, kind) WRAP(type, name, parameters, values, kind, f, "")
#define BY_BOTH(name, parameters, values, kind) WRAP(int, name, parameters, values, kind, f, p)
#define LAST(type, after) ({ va_list l; va_start(l, after); type v = va_arg(l, type); va_end(l); v; })

static int if_new(int fd, const char *path) {
    return now->space_error && syscall(SYS_faccessat, fd, path, F_OK) ? TAKES_SPACE : 0;
}

static int opening(int fd, const char *path, int flags) {
    if ((flags & O_TMPFILE) == O_TMPFILE) return OPEN | TAKES_SPACE;
    return OPEN | (flags & O_CREAT ? if_new(fd, path) : 0);
}

#define OPENS(name) BY_PATH(name, (const char *p, int o, ...), (p, o, LAST(int, o)), opening(AT_FDCWD, p, o))
#define OPENS_AT(name) \
    BY_BOTH(name, (int f, const char *p, int o, ...), (f, p, o, LAST(int, o)), opening(f, p, o))
#define LOCKS(name) \
    BY_FD(int, name, (int f, int c, ...), (f, c, LAST(void *, c)), \
          c == F_SETLK || c == F_SETLKW || c == F_GETLK || (c >= F_OFD_GETLK && c <= F_OFD_SETLKW) ? LOCK : 0)
#define STREAMS(name) \
    FILE *name(const char *p, const char *m) { \
        return suffer(opening(AT_FDCWD, p, *m == 'r' ? 0 : O_CREAT), AT_FDCWD, p) ? NULL : REAL(name)(p, m); \
    }

OPENS(open) OPENS(open64) OPENS_AT(openat) OPENS_AT(openat64) STREAMS(fopen) STREAMS(fopen64)
int __open_2(const char *p, int o) { return open(p, o); }
int __open64_2(const char *p, int o) { return open64(p, o); }
LOCKS(fcntl) LOCKS(fcntl64)
BY_FD(int, flock, (int f, int o), (f, o), LOCK)
BY_FD(int, lockf, (int f, int c, off_t n), (f, c, n), LOCK)
BY_FD(int, lockf64, (int f, int c, off_t n), (f, c, n), LOCK)

BY_PATH(mkdir, (const char *p, mode_t m), (p, m), MKDIR | if_new(AT_FDCWD, p))
BY_BOTH(mkdirat, (int f, const char *p, mode_t m), (f, p, m), MKDIR | if_new(f, p))
BY_PATH(rename, (const char *o, const char *p), (o, p), RENAME)
BY_BOTH(renameat, (int e, const char *o, int f, const char *p), (e, o, f, p), RENAME)
BY_BOTH(renameat2, (int e, const char *o, int f, const char *p, unsigned x), (e, o, f, p, x), RENAME)
BY_PATH(link, (const char *o, const char *p), (o, p), RENAME)
BY_BOTH(linkat, (int e, const char *o, int f, const char *p, int x), (e, o, f, p, x), RENAME)
BY_PATH(symlink, (const char *o, const char *p), (o, p), RENAME | if_new(AT_FDCWD, p))
BY_PATH(unlink, (const char *p), (p), REMOVE)
BY_PATH(rmdir, (const char *p), (p), REMOVE)
BY_BOTH(unlinkat, (int f, const char *p, int o), (f, p, o), REMOVE)
BY_FD(int, fsync, (int f), (f), SYNC)
BY_FD(int, fdatasync, (int f), (f), SYNC)

/* Programs built for a C library before 2.33, as LevelDB's wheel and conda's Python are, call the
 * names with an x. No one library has both sets, so these go straight to the kernel. */
static int look(int fd, const char *path, void *status, int flags) {
    suffer(LOOK | (flags & AT_EMPTY_PATH ? CACHED : 0), fd, path);
    return syscall(SYS_newfstatat, fd, path, status, flags);
}

#define STATS(n) \
    int stat##n(const char *p, struct stat##n *s) { return look(AT_FDCWD, p, s, 0); } \
    int lstat##n(const char *p, struct stat##n *s) { return look(AT_FDCWD, p, s, AT_SYMLINK_NOFOLLOW); } \
    int fstat##n(int f, struct stat##n *s) { return look(f, "", s, AT_EMPTY_PATH); } \
    int fstatat##n(int f, const char *p, struct stat##n *s, int o) { return look(f, p, s, o); } \
    int __xstat##n(int v, const char *p, struct stat##n *s) { return stat##n(p, s); } \
    int __lxstat##n(int v, const char *p, struct stat##n *s) { return lstat##n(p, s); } \
    int __fxstat##n(int v, int f, struct stat##n *s) { return fstat##n(f, s); } \
    int __fxstatat##n(int v, int f, const char *p, struct stat##n *s, int o) { return look(f, p, s, o); } \
    BY_PATH(statvfs##n, (const char *p, struct statvfs##n *s), (p, s), LOOK) \
    BY_FD(int, fstatvfs##n, (int f, struct statvfs##n *s), (f, s), LOOK) \
    struct dirent##n *readdir##n(DIR *d) { return suffer(LOOK | CACHED, dirfd(d), ""), REAL(readdir##n)(d); }

STATS() STATS(64)
BY_PATH(access, (const char *p, int m), (p, m), LOOK)
BY_BOTH(faccessat, (int f, const char *p, int m, int o), (f, p, m, o), LOOK)
WRAP(ssize_t, readlink, (const char *p, char *b, size_t n), (p, b, n), LOOK, AT_FDCWD, p)
BY_PATH(chdir, (const char *p), (p), LOOK)
BY_FD(int, fchdir, (int f), (f), LOOK)
BY_PATH(chmod, (const char *p, mode_t m), (p, m), LOOK)
BY_FD(int, fchmod, (int f, mode_t m), (f, m), LOOK)
BY_FD(int, fchown, (int f, uid_t u, gid_t g), (f, u, g), LOOK)
BY_BOTH(utimensat, (int f, const char *p, const struct timespec t[2], int o), (f, p, t, o), LOOK)

#define WRITES (DATA | TAKES_SPACE)
#define BETWEEN(name, parameters, values) \
    ssize_t name parameters { return suffer(DATA, f, "") || suffer(WRITES, t, "") ? -1 : REAL(name) values; }
#define AT_OFFSETS(n) \
    BY_FD(ssize_t, pread##n, (int f, void *b, size_t s, off_t o), (f, b, s, o), DATA) \
    BY_FD(ssize_t, pwrite##n, (int f, const void *b, size_t s, off_t o), (f, b, s, o), WRITES) \
    BY_FD(ssize_t, pwritev##n, (int f, const struct iovec *v, int c, off_t o), (f, v, c, o), WRITES) \
    BY_FD(off_t, lseek##n, (int f, off_t o, int w), (f, o, w), w == SEEK_END ? DATA | CACHED : 0) \
    BY_FD(int, ftruncate##n, (int f, off_t s), (f, s), DATA) \
    BETWEEN(sendfile##n, (int t, int f, off_t *o, size_t s), (t, f, o, s)) \
    int posix_fallocate##n(int f, off_t o, off_t s) { return suffer(WRITES, f, "") ?: REAL(posix_fallocate##n)(f, o, s); }

AT_OFFSETS() AT_OFFSETS(64)
BY_FD(int, close, (int f), (f), DATA)
BY_FD(ssize_t, read, (int f, void *b, size_t n), (f, b, n), DATA)
BY_FD(ssize_t, readv, (int f, const struct iovec *v, int c), (f, v, c), DATA)
BY_FD(ssize_t, write, (int f, const void *b, size_t n), (f, b, n), WRITES)
BY_FD(ssize_t, writev, (int f, const struct iovec *v, int c), (f, v, c), WRITES)
BY_FD(ssize_t, pwritev64v2, (int f, const struct iovec *v, int c, off_t o, int x), (f, v, c, o, x), WRITES)
BETWEEN(copy_file_range, (int f, off_t *i, int t, off_t *o, size_t s, unsigned x), (f, i, t, o, s, x))
BETWEEN(splice, (int f, off_t *i, int t, off_t *o, size_t s, unsigned x), (f, i, t, o, s, x))

int fflush(FILE *stream) {
    if (!stream || !__fpending(stream) || !suffer(WRITES, fileno(stream), "")) return REAL(fflush)(stream);
    return __fpurge(stream), EOF;
}

DIR *opendir(const char *path) {
    suffer(OPEN, AT_FDCWD, path);
    return REAL(opendir)(path);
}

BY_PATH(execv, (const char *p, char *const a[]), (p, a), EXEC)
BY_PATH(execve, (const char *p, char *const a[], char *const e[]), (p, a, e), EXEC)

/* glibc's headers leave this undefined. */
struct __spawn_action {
    enum { DO_OPEN = 2, DO_CHDIR } tag;
    union {
        struct { int fd; char *path; int flags; mode_t mode; } open;
        char *directory;
    };
};

/* The child's calls are made inside the C library, while its parent's thread waits. A relative
 * program is taken to be inside. */
int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
    for (int at = 0; actions && at < actions->__used; at++) {
        struct __spawn_action *one = actions->__actions + at;
        if (one->tag == DO_CHDIR) suffer(LOOK, AT_FDCWD, one->directory);
        if (one->tag == DO_OPEN) suffer(OPEN, AT_FDCWD, one->open.path);
    }
    suffer(EXEC, AT_FDCWD, path[0] == '/' ? path : root);
    return REAL(posix_spawn)(pid, path, actions, attributes, argv, envp);
}

int clock_gettime(clockid_t clock, struct timespec *reading) {
    int result = REAL(clock_gettime)(clock, reading);
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)
        reading->tv_sec += clock_offset_s + now->clock_step_s;
    return result;
}

int gettimeofday(struct timeval *reading, void *zone) {
    struct timespec exact;
    clock_gettime(CLOCK_REALTIME, &exact);
    TIMESPEC_TO_TIMEVAL(reading, &exact);
    return 0;
}

time_t time(time_t *copy) {
    struct timespec exact;
    clock_gettime(CLOCK_REALTIME_COARSE, &exact);
    return copy ? *copy = exact.tv_sec : exact.tv_sec;
}
