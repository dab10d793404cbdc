/* Linked into a build of the extension with --wrap. It kills the daemon just before or after the system call that
 * the file $TRIPWIRE names, or makes that call fail. Calls that Python makes do not pass through here. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_armed(const char *event, const char *call)
{
    char armed[64] = "", wire[64];
    int error = errno, fd = open(getenv("TRIPWIRE"), O_RDONLY);
    snprintf(wire, sizeof wire, "%s %s", event, call);
    int matches = fd >= 0 && read(fd, armed, sizeof armed - 1) > 0 && !strcmp(armed, wire);
    if (fd >= 0)
        close(fd);
    if (matches)
        unlink(getenv("TRIPWIRE"));
    errno = error;
    return matches;
}

/* No wrapped call has more than five arguments, and each fits a register. */
#define WRAP(call, is_a_change) \
    int __real_##call(long, long, long, long, long); \
    int __wrap_##call(long a, long b, long c, long d, long e) \
    { \
        if (is_a_change && is_armed("fail", #call)) \
            return errno = EIO, -1; \
        if (is_a_change && is_armed("before", #call)) \
            raise(SIGKILL); \
        int result = __real_##call(a, b, c, d, e); \
        if (is_a_change && is_armed("after", #call)) \
            raise(SIGKILL); \
        return result; \
    }

WRAP(openat64, c & O_CREAT)
WRAP(mkdirat, 1)
WRAP(unlinkat, 1)
WRAP(linkat, 1)
WRAP(renameat, 1)
