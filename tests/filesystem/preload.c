/* Preloaded into a process, this makes one directory behave as a shared file system on a bad day,
 * and moves the wall clock. bed.py changes `struct conditions` while the process runs. */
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
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

enum { OPEN = 1, MKDIR = 2, RENAME = 4, SYNC = 8, REMOVE = 16, LOOK = 32, EXEC = 64, DATA = 128 };
enum { TAKES_SPACE = 256, LOCK = 512 };

struct conditions {
    int32_t delayed, delay_us, stalled, space_error, lock_error, clock_step_s;
    int32_t waiting; /* Counts the calls that are stalled now. */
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
        if (readlink(fd == AT_FDCWD ? "/proc/thread-self/cwd" : link, base, sizeof base - 1) < 0)
            return 0;
        path = base;
    }
    return !strncmp(path, root, root_length) && (!path[root_length] || path[root_length] == '/');
}

static int is_chosen(void) {
    for (char *word = arguments; word < arguments + arguments_length; word += strlen(word) + 1)
        if (!strcmp(word, (const char *)now->node)) return 1;
    return !now->node[0];
}

/* Waits as the conditions say, and returns whether the call is to fail. */
static int suffer(int kind, int fd, const char *path) {
    int error = kind & TAKES_SPACE ? now->space_error : kind & LOCK ? now->lock_error : 0;
    int saved = errno;
    if (!(error || kind & (now->delayed | now->stalled))) return 0;
    if (!is_inside(fd, path ? path : "")) return errno = saved, 0;
    if (kind & now->stalled && is_chosen()) {
        __atomic_add_fetch(&now->waiting, 1, __ATOMIC_SEQ_CST);
        while (kind & now->stalled) usleep(20000);
        __atomic_sub_fetch(&now->waiting, 1, __ATOMIC_SEQ_CST);
    }
    if (kind & now->delayed) usleep(now->delay_us);
    errno = error ? error : saved;
    return error;
}

#define REAL(name) ({ static void *found; (typeof(&name))(found ?: (found = dlsym(RTLD_NEXT, #name))); })
#define WRAP(type, name, parameters, values, kind, fd, path) \
    type name parameters { return suffer(kind, fd, path) ? (type)-1 : REAL(name) values; }
#define BY_PATH(name, parameters, values, kind) WRAP(int, name, parameters, values, kind, AT_FDCWD, p)
#define BY_FD(type, name, parameters, values, kind) WRAP(type, name, parameters, values, kind, f, "")
#define LAST(type, after) ({ va_list l; va_start(l, after); type v = va_arg(l, type); va_end(l); v; })

static int opening(int fd, const char *path, int flags) {
    int is_new = flags & O_CREAT && now->space_error && syscall(SYS_faccessat, fd, path, F_OK);
    return OPEN | (is_new ? TAKES_SPACE : 0);
}

#define OPENS(name) BY_PATH(name, (const char *p, int o, ...), (p, o, LAST(int, o)), opening(AT_FDCWD, p, o))
#define OPENS_AT(name) \
    WRAP(int, name, (int f, const char *p, int o, ...), (f, p, o, LAST(int, o)), opening(f, p, o), f, p)
#define LOCKS(name) \
    BY_FD(int, name, (int f, int c, ...), (f, c, LAST(void *, c)), \
          c == F_SETLK || c == F_SETLKW || c == F_GETLK || c == F_OFD_SETLK ? LOCK : 0)
#define STREAMS(name) \
    FILE *name(const char *p, const char *m) { \
        return suffer(opening(AT_FDCWD, p, *m == 'r' ? 0 : O_CREAT), AT_FDCWD, p) ? NULL : REAL(name)(p, m); \
    }

OPENS(open) OPENS(open64) OPENS_AT(openat) OPENS_AT(openat64) STREAMS(fopen) STREAMS(fopen64)
LOCKS(fcntl) LOCKS(fcntl64)
BY_FD(int, flock, (int f, int o), (f, o), LOCK)
BY_PATH(mkdir, (const char *p, mode_t m), (p, m), MKDIR | (access(p, F_OK) ? TAKES_SPACE : 0))
WRAP(int, mkdirat, (int f, const char *p, mode_t m), (f, p, m), MKDIR, f, p)
BY_PATH(rename, (const char *o, const char *p), (o, p), RENAME)
BY_PATH(link, (const char *o, const char *p), (o, p), RENAME)
BY_PATH(unlink, (const char *p), (p), REMOVE)
BY_PATH(rmdir, (const char *p), (p), REMOVE)
WRAP(int, unlinkat, (int f, const char *p, int o), (f, p, o), REMOVE, f, p)
BY_PATH(stat, (const char *p, struct stat *s), (p, s), LOOK)
BY_PATH(stat64, (const char *p, struct stat64 *s), (p, s), LOOK)
BY_PATH(access, (const char *p, int m), (p, m), LOOK)
BY_PATH(chdir, (const char *p), (p), LOOK)
BY_FD(int, fsync, (int f), (f), SYNC)
BY_FD(int, fdatasync, (int f), (f), SYNC)
BY_FD(int, close, (int f), (f), DATA)
BY_FD(ssize_t, read, (int f, void *b, size_t n), (f, b, n), DATA)
BY_FD(ssize_t, pread, (int f, void *b, size_t n, off_t o), (f, b, n, o), DATA)
BY_FD(ssize_t, pread64, (int f, void *b, size_t n, off_t o), (f, b, n, o), DATA)
BY_FD(ssize_t, write, (int f, const void *b, size_t n), (f, b, n), DATA | TAKES_SPACE)
BY_FD(ssize_t, pwrite, (int f, const void *b, size_t n, off_t o), (f, b, n, o), DATA | TAKES_SPACE)
BY_FD(ssize_t, pwrite64, (int f, const void *b, size_t n, off_t o), (f, b, n, o), DATA | TAKES_SPACE)

DIR *opendir(const char *path) {
    suffer(OPEN, AT_FDCWD, path);
    return REAL(opendir)(path);
}

/* A relative path is taken to be inside, as the child's directory cannot be seen from here. */
int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
    suffer(EXEC, AT_FDCWD, path[0] == '/' ? path : root);
    return REAL(posix_spawn)(pid, path, actions, attributes, argv, envp);
}

int clock_gettime(clockid_t clock, struct timespec *reading) {
    int result = REAL(clock_gettime)(clock, reading);
    if (clock == CLOCK_REALTIME) reading->tv_sec += clock_offset_s + now->clock_step_s;
    return result;
}
