/* `run_tasks`, on threads that help the caller.
 *
 * Each thread has a share of the tasks, so that the same weights stay in its cache. When that is
 * done it takes from the others' shares. The caller thus never waits for a helper that has no core,
 * unless that one has begun a task. A helper spins briefly between calls, or until `rest_threads`.
 */

#include "module.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define SPIN_NANOSECONDS 500000 /* Enough for a cheap environment's step between two updates. */
#define SPINS_BETWEEN_YIELDS 256

#if defined(__x86_64__)
#define PAUSE() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define PAUSE() __asm__ volatile("yield")
#else
#define PAUSE()
#endif

enum { IDLE, ASKED, WORKING };

typedef struct {
    _Alignas(128) atomic_int state, sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} Helper;

typedef struct {
    _Alignas(128) atomic_ptrdiff_t next;
    ptrdiff_t stop;
} Share;

static Helper helpers[MOST_THREADS]; /* The first is unused, as thread 0 is the caller. */
static Share shares[MOST_THREADS];
static struct {
    Task *task;
    void *context;
    int threads;
} job;
static atomic_flag is_in_use = ATOMIC_FLAG_INIT;
static atomic_int is_resting;
static int started = 1;

static long long
nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void
wait_for(Helper *helper, int state)
{
    long long began = 0;
    for (unsigned spins = 1; helper->state != state; spins++) {
        PAUSE();
        if (spins % SPINS_BETWEEN_YIELDS) {
            continue;
        }
        long long now = nanoseconds();
        began = began ? began : now;
        if (now - began < SPIN_NANOSECONDS && !is_resting) {
            sched_yield();
            continue;
        }
        pthread_mutex_lock(&helper->lock);
        helper->sleepers++;
        if (helper->state != state) {
            pthread_cond_wait(&helper->changed, &helper->lock);
        }
        helper->sleepers--;
        pthread_mutex_unlock(&helper->lock);
        began = 0;
    }
}

static void
announce(Helper *helper, int state)
{
    helper->state = state;
    if (helper->sleepers) {
        pthread_mutex_lock(&helper->lock);
        pthread_cond_broadcast(&helper->changed);
        pthread_mutex_unlock(&helper->lock);
    }
}

/* Returns whether the helper had been asked and had not begun, in which case it now has `state`. */
static int
take_request(Helper *helper, int state)
{
    int asked = ASKED;
    return atomic_compare_exchange_strong(&helper->state, &asked, state);
}

static void
work(int thread)
{
    for (int turn = 0; turn < job.threads; turn++) {
        Share *share = &shares[(thread + turn) % job.threads];
        for (ptrdiff_t index; (index = share->next++) < share->stop;) {
            job.task(job.context, index, thread);
        }
    }
}

static void *
help(void *argument)
{
    for (Helper *helper = argument;;) {
        wait_for(helper, ASKED);
        if (take_request(helper, WORKING)) {
            work((int)(helper - helpers));
            announce(helper, IDLE);
        }
    }
    return NULL;
}

static void
forget_helpers(void)
{
    started = 1;
    atomic_flag_clear(&is_in_use);
}

/* Returns how many threads there are, up to `wanted`. The helpers take no signal. */
static int
start_helpers(int wanted)
{
    static int knows_of_forks;
    while (started < wanted) {
        knows_of_forks = knows_of_forks || pthread_atfork(NULL, NULL, forget_helpers) == 0;
        Helper *helper = &helpers[started];
        helper->state = IDLE;
        helper->sleepers = 0;
        pthread_mutex_init(&helper->lock, NULL);
        pthread_cond_init(&helper->changed, NULL);
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_t thread;
        int failed = !knows_of_forks || pthread_create(&thread, NULL, help, helper);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (failed) {
            return started;
        }
        pthread_detach(thread);
        started++;
    }
    return wanted;
}

void
run_tasks(Task *task, void *context, ptrdiff_t count, int threads)
{
    threads = (int)Py_MIN(Py_MIN(threads, MOST_THREADS), count);
    if (threads < 2 || atomic_flag_test_and_set(&is_in_use)) {
        for (ptrdiff_t index = 0; index < count; index++) {
            task(context, index, 0);
        }
        return;
    }
    is_resting = 0;
    job.task = task;
    job.context = context;
    job.threads = threads = start_helpers(threads);
    for (int thread = 0; thread < threads; thread++) {
        atomic_store_explicit(&shares[thread].next, count * thread / threads, memory_order_relaxed);
        shares[thread].stop = count * (thread + 1) / threads;
    }
    for (int thread = 1; thread < threads; thread++) {
        announce(&helpers[thread], ASKED);
    }
    work(0);
    for (int thread = 1; thread < threads; thread++) {
        if (!take_request(&helpers[thread], IDLE)) {
            wait_for(&helpers[thread], IDLE);
        }
    }
    atomic_flag_clear(&is_in_use);
}

static PyObject *
rest_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
{
    is_resting = 1;
    Py_RETURN_NONE;
}

PyMethodDef thread_functions[] = {FUNCTION(rest_threads), NO_MORE_FUNCTIONS};
