/* Whole small files. */
#pragma once

#include "common/error.h"
#include "common/text.h"

bool file_exists(const char *path);
/* Where a module that is loaded at run time lies: in lib/sluice, beside the program's own folder. Free it. */
char *file_module_path(const char *name);

/* Appends the file to `contents`, less a leading byte-order mark. A missing file is ERROR_NOT_FOUND. */
bool file_read_text(const char *path, TextBuffer *contents, Error *error);

/* Readers see the old file or the new one, never a part. */
bool file_replace(const char *path, Text contents, Error *error);
