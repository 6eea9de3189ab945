#include "signals.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SIGNAL_STACK (256 << 10)

static const int CRASHES[] = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
static const int FROM_OUTSIDE[] = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2};

static lp_board *board;
static pid_t worker, trainer;
static char trainer_status[48];
static uint64_t survived_at_start;
static void (*unwind)(int);
static volatile sig_atomic_t unwinding;

uint64_t lp_survived_signals(void) {
    uint64_t mask = 0;
    for (size_t i = 0; i < COUNT(FROM_OUTSIDE); i++) {
        struct sigaction action;
        if (sigaction(FROM_OUTSIDE[i], NULL, &action) == 0 && action.sa_handler != SIG_DFL)
            mask |= UINT64_C(1) << (FROM_OUTSIDE[i] - 1);
    }
    return mask;
}

static uint64_t hex_mask(const char *text) {
    uint64_t mask = 0;
    for (; (*text >= '0' && *text <= '9') || (*text >= 'a' && *text <= 'f'); text++)
        mask = mask << 4 | (uint64_t)(*text <= '9' ? *text - '0' : *text - 'a' + 10);
    return mask;
}

/* Asks the kernel now, because a trainer may install its handler after the workers have started. */
static bool trainer_survives(int number) {
    char text[8192];
    uint64_t mask = survived_at_start;
    int fd = open(trainer_status, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        ssize_t length = read(fd, text, sizeof text - 1);
        close(fd);
        text[length > 0 ? length : 0] = '\0';
        const char *ignored = strstr(text, "\nSigIgn:\t"), *caught = strstr(text, "\nSigCgt:\t");
        if (ignored && caught)
            mask = hex_mask(ignored + 9) | hex_mask(caught + 9);
    }
    return mask >> (number - 1) & 1;
}

/* The worker's own forks inherit the handlers, and must not write on its board. */
static void die_by(int number) {
    if (getpid() == worker)
        board->signal = number;
    signal(number, SIG_DFL);
    raise(number);
}

static void on_crash(int number) {
    if (getpid() == worker)
        board->crashed_thread = syscall(SYS_gettid);
    die_by(number);
}

static void on_stop_request(void) {
    if (board->phase == LP_LEAVING)
        return;
    if (unwinding) /* Python never got to run the first request */
        _exit(0);
    unwinding = 1;
    unwind(SIGTERM);
}

static void on_outside(int number, siginfo_t *info, void *context) {
    (void)context;
    int saved = errno;
    pid_t self = getpid(), sender = info->si_pid;
    /* A dataset's own processes are spared like the worker, except when the dataset ends them. */
    bool from_dataset = self != worker && (sender == worker || sender == self || sender == getppid());
    /* The pid alone is no proof of a request: the trainer may be signalling its whole group. */
    if (self == worker && number == SIGTERM && board->stop && sender == trainer)
        on_stop_request();
    else if (from_dataset || (number != SIGINT && !trainer_survives(number)))
        die_by(number);
    errno = saved;
}

int lp_add_signal_stack(void) {
    stack_t stack = {.ss_size = SIGNAL_STACK};
    stack.ss_sp = mmap(NULL, SIGNAL_STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return stack.ss_sp == MAP_FAILED ? -1 : sigaltstack(&stack, NULL);
}

int lp_install_worker_handlers(lp_board *shared, int main_pid, uint64_t survived) {
    board = shared;
    worker = getpid();
    trainer = main_pid;
    survived_at_start = survived;
    unwinding = 0;
    snprintf(trainer_status, sizeof trainer_status, "/proc/%d/status", main_pid);

    struct sigaction crash = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK};
    for (size_t i = 0; i < COUNT(CRASHES); i++)
        if (sigaction(CRASHES[i], &crash, NULL) < 0)
            return -1;

    /* A handler and not SIG_IGN, which would pass on to the programs that a dataset runs. */
    struct sigaction outside = {.sa_sigaction = on_outside, .sa_flags = SA_SIGINFO | SA_RESTART};
    sigfillset(&outside.sa_mask);
    for (size_t i = 0; i < COUNT(FROM_OUTSIDE); i++) {
        struct sigaction old;
        if (sigaction(FROM_OUTSIDE[i], NULL, &old) < 0)
            return -1;
        if (FROM_OUTSIDE[i] == SIGTERM)
            unwind = old.sa_handler;
        if (old.sa_handler != SIG_IGN && sigaction(FROM_OUTSIDE[i], &outside, NULL) < 0)
            return -1;
    }
    return 0;
}

#define EACH_SIGNAL(number, mask) \
    for (int number = 1; number <= 64 && number < NSIG; number++) \
        if ((mask) >> (number - 1) & 1)

static struct sigaction usual[NSIG];
static volatile int pending[NSIG], holds[NSIG];

static void pass_on(int number) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (!holds[number] && __atomic_exchange_n(&pending[number], 0, __ATOMIC_SEQ_CST))
        kill(getpid(), number);
}

static void remember(int number);

/* Also needed outside a hold: system() on another thread may save our handler in one, and put it back later. */
static void restore(int number) {
    struct sigaction current;
    if (sigaction(number, NULL, &current) == 0 && current.sa_handler == remember)
        sigaction(number, &usual[number], NULL);
}

static void remember(int number) {
    int saved = errno;
    pending[number] = 1;
    if (!holds[number])
        restore(number);
    pass_on(number); /* on another thread, this may be running only after the release */
    errno = saved;
}

static void forget_holds(void) {
    EACH_SIGNAL(number, UINT64_MAX) {
        if (usual[number].sa_handler != SIG_DFL)
            restore(number);
        holds[number] = pending[number] = 0;
    }
}

void lp_hold_signals(uint64_t mask) {
    static bool watching_forks;
    if (worker && worker == getpid()) /* its own handlers go by the sender, which a second sending would lose */
        return;
    if (!watching_forks)
        watching_forks = pthread_atfork(NULL, NULL, forget_holds) == 0;
    struct sigaction current, action = {.sa_handler = remember, .sa_flags = SA_RESTART | SA_ONSTACK};
    EACH_SIGNAL(number, mask) {
        if (holds[number]++ > 0 || sigaction(number, NULL, &current) < 0)
            continue;
        if (current.sa_handler != SIG_DFL && current.sa_handler != SIG_IGN && current.sa_handler != remember) {
            usual[number] = current;
            sigaction(number, &action, NULL);
        }
    }
}

void lp_release_signals(uint64_t mask) {
    EACH_SIGNAL(number, mask) {
        if (holds[number] == 1)
            restore(number);
        if (holds[number] > 0 && --holds[number] == 0)
            pass_on(number);
    }
}

int lp_signal_is_pending(int number) { return pending[number]; }
