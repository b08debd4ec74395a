/* Changing bytes at random mostly breaks JSON's syntax, and so never reaches the code that reads its values. */
#pragma once

#include <stddef.h>

/* Replaces one value by an awkward one, or by another from the same text. Returns the new length, or 0 if it has
 * changed nothing. */
size_t json_mutate(char *bytes, size_t length, size_t length_max, unsigned seed);
