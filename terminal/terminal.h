/* The commands that use a server from the terminal. Each takes the arguments that follow its name, prints its own help
 * and errors, and returns the exit status. */
#pragma once

int chat_main(int count, char **arguments);
int batch_main(int count, char **arguments);
