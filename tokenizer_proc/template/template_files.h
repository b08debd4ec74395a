/* Where a tokenizer's folder keeps its chat templates and special tokens. */
#pragma once

#include "common/json.h"

typedef struct {
    const char *folder;
    Json *config;    /* tokenizer_config.json; each of these is NULL if the file is missing */
    Json *token_map; /* special_tokens_map.json */
} TemplateFiles;

/* Close it whether or not it opens. */
bool template_files_open(TemplateFiles *files, const char *folder, Error *error);
void template_files_close(TemplateFiles *files);

/* An object from each special token's name to its text. */
Json *template_files_special_tokens(const TemplateFiles *files);

/* Appends the source of the template `name`. A lone template is "default". Fails with ERROR_NOT_FOUND if it is not
 * there. */
bool template_files_read(const TemplateFiles *files, const char *name, TextBuffer *source, Error *error);

/* The same for one file: Jinja or, if its name ends in .json, an object with a "chat_template". */
bool template_file_read(const char *path, const char *name, TextBuffer *source, Error *error);
