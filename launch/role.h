/* The start of a process that a supervisor made (child.h): it reads its order, and becomes the tokenizer process, a
 * scheduler or a worker. */
#pragma once

/* `name` is the process's title without its prefix. Returns the exit status. */
int role_main(const char *name);
