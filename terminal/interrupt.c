#include "terminal/interrupt.h"

#include <signal.h>
#include <stddef.h>

static volatile sig_atomic_t pending;

static void note(int signal)
{
    pending = signal;
}

void interrupt_catch(int signal)
{
    struct sigaction present;
    if (sigaction(signal, NULL, &present) == 0 && present.sa_handler != SIG_IGN)
        sigaction(signal, &(struct sigaction){.sa_handler = note}, NULL);
}

int interrupt_pending(void)
{
    return pending;
}

void interrupt_clear(void)
{
    pending = 0;
}

void interrupt_deliver(void)
{
    if (pending) {
        signal(pending, SIG_DFL);
        raise(pending);
    }
}
