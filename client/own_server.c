#include "client/own_server.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/log.h"

/* The supervisor writes its address and a newline to the descriptor in SLUICE_READY_FD when it serves. */
__attribute__((noreturn)) static void become_server(const Arguments *flags, int ready_descriptor, pid_t parent)
{
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != parent)
        _exit(EXIT_FAILURE);
    setenv("SLUICE_READY_FD", string_format("%d", dup(ready_descriptor)), 1);
    setsid();
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC); /* the input and the output are the command's alone */
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);

    Arguments command = {0};
    char *const start[] = {"sluice", "serve", "--port", "0"};
    for (size_t i = 0; i < COUNT_OF(start) + flags->count; i++)
        array_push(&command, i < COUNT_OF(start) ? start[i] : flags->items[i - COUNT_OF(start)]);
    array_push(&command, NULL);
    /* By its real path, which gives the process its name. */
    char program[PATH_MAX];
    execv(realpath("/proc/self/exe", program) ? program : "/proc/self/exe", command.items);
    log_error("Cannot run the server: %s.", strerror(errno));
    _exit(EXIT_FAILURE);
}

bool own_server_start(OwnServer *server, const Arguments *flags, Error *error)
{
    int ready[2];
    if (pipe2(ready, O_CLOEXEC) != 0)
        return error_set(error, ERROR_SYSTEM, "Cannot make a pipe: %s.", strerror(errno));
    pid_t parent = getpid();
    server->process = fork();
    if (server->process == 0)
        become_server(flags, ready[1], parent);
    bool ok = server->process > 0 || error_set(error, ERROR_SYSTEM, "Cannot start the server: %s.", strerror(errno));
    close(ready[1]);
    char byte = 0;
    while (read(ready[0], &byte, 1) == 1 && byte != '\n')
        text_buffer_append_byte(&server->url, byte);
    close(ready[0]);
    return ok && (byte == '\n' || error_set(error, ERROR_SYSTEM, "The server did not start. Its log says why."));
}

bool own_server_finish(OwnServer *server, bool should_stop, Error *error)
{
    text_buffer_release(&server->url);
    if (server->process <= 0)
        return true;
    if (should_stop)
        kill(server->process, SIGTERM);
    int status;
    while (waitpid(server->process, &status, 0) < 0)
        if (errno != EINTR)
            return error_set(error, ERROR_SYSTEM, "Cannot wait for the server: %s.", strerror(errno));
    if (WIFSIGNALED(status))
        return error_set(error, ERROR_SYSTEM, "The server was ended by signal %d.", WTERMSIG(status));
    return !WEXITSTATUS(status) ||
           error_set(error, ERROR_SYSTEM, "The server ended with status %d.", WEXITSTATUS(status));
}
