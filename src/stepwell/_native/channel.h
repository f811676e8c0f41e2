/* The rings of a `Channel`, for channel.c, and for plan.c and serving.c at their two ends. */

#include "extension.h"

#include <sched.h>
#include <stdatomic.h>
#include <time.h>

/* These, and the layout below, are the twin's. The two ends of a link may run one each. */
#define WINDOW 16
#define SLOT_BYTES (16 * 1024 + 64)
#define LATE_NS 1000000
#define LONGEST_SPIN_NS 20000000

typedef struct {
    _Atomic int64_t count; /* One more than the number of its message. Stored last. */
    int64_t time;
    int64_t length; /* Negative for what `spill` returned. */
    char payload[SLOT_BYTES - 3 * sizeof(int64_t)];
} Slot;

typedef struct {
    _Atomic int64_t parked;
    char rest_of_head[128 - sizeof(int64_t)];
    Slot slots[WINDOW];
} Ring;

#define PAYLOAD_BYTES ((Py_ssize_t)sizeof(((Slot *)0)->payload))

typedef struct {
    PyObject_HEAD
    PyObject *outgoing, *incoming; /* Memoryviews. These and `owner` are NULL once it is closed. */
    PyObject *owner;
    Py_ssize_t looks;
    long long spins_from;
    int home_core;
} Channel;

static inline int64_t
now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline Ring *
ring_of(PyObject *view)
{
    return PyMemoryView_GET_BUFFER(view)->buf;
}

static inline int
holds(Slot *slot, long long number)
{
    return atomic_load_explicit(&slot->count, memory_order_acquire) > number;
}

/* Looks for a message between yields. Call it without the GIL. */
static inline int
spin(Slot *slot, long long number, Py_ssize_t looks)
{
    int has_come = 0;
    int64_t give_up_at = now_ns() + LONGEST_SPIN_NS;
    do {
        sched_yield();
        has_come = holds(slot, number);
    } while (!has_come && --looks > 0 && now_ns() < give_up_at);
    return has_come;
}

/* The letters of the dtypes whose arrays are sent as they lie, after that letter. */
#define RAW_CODES "?bBhHiIlLefd"

extern PyTypeObject ChannelType;

/* `Channel.write` and `Channel.read`. The first returns 0, or -1 with an exception set. */
int write_message(Channel *self, long long number, PyObject *message);
PyObject *read_message(Channel *self, long long number, int waits);
