/* Turns a signal that would end the process into a note that its loop reads. */
#pragma once

/* The signal still breaks off a read or a wait. One that the process inherited as ignored stays so. */
void interrupt_catch(int signal);

/* The last signal that was caught, or 0. */
int interrupt_pending(void);
void interrupt_clear(void);
/* Ends the process by that signal, if there is one, so that a shell's loop around the command stops too. */
void interrupt_deliver(void);
