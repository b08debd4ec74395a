/* Unicode's four normal forms, in time that stays near linear however many combining marks follow one another. */
#pragma once

#include "common/text.h"

typedef struct {
    bool composes;      /* the C of NFC, as against D */
    bool is_compatible; /* the K of NFKC */
} NormalForm;

/* `text` is valid UTF-8. */
void normal_form_append(NormalForm form, Text text, TextBuffer *out);
