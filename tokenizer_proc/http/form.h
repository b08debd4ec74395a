/* A body of the type multipart/form-data. */
#pragma once

#include "common/error.h"
#include "common/text.h"

enum {
    FORM_FIELDS_MAX = 64,
};

/* It borrows from the body. */
typedef struct {
    Text names[FORM_FIELDS_MAX];
    Text values[FORM_FIELDS_MAX];
    size_t count;
} Form;

bool form_parse(Form *form, Text content_type, Text body, Error *error);
/* The first field of that name. One that is missing is empty. */
Text form_value(const Form *form, const char *name);
