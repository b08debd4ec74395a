#include "tokenizer_proc/text/base64.h"

#include <ctype.h>
#include <openssl/evp.h>

#include "common/arithmetic.h"
#include "common/error.h"

/* OpenSSL takes only whole groups of the standard alphabet. Returns the count of digits. */
static size_t tidy(Text text, TextBuffer *tidied)
{
    char *start = text_buffer_extend(tidied, text.length), *end = start;
    for (size_t i = 0; i < text.length; i++)
        if (!isspace((unsigned char)text.bytes[i]))
            *end++ = text.bytes[i] == '-' ? '+' : text.bytes[i] == '_' ? '/' : text.bytes[i];
    while (end > start && end[-1] == '=')
        end--;
    size_t digits = (size_t)(end - start);
    text_buffer_truncate(tidied, digits);
    while (tidied->length % 4 != 0)
        text_buffer_append_byte(tidied, 'A');
    return digits;
}

bool base64_decode(Text text, TextBuffer *out)
{
    CHECK(text.length < INT32_MAX / 2);
    TextBuffer tidied = {0};
    size_t digits = tidy(text, &tidied), start = out->length;
    Text groups = text_buffer_view(&tidied);
    bool ok = digits % 4 != 1 && !memchr(groups.bytes, '=', digits) &&
              EVP_DecodeBlock((unsigned char *)text_buffer_extend(out, groups.length / 4 * 3),
                              (const unsigned char *)groups.bytes, (int)groups.length) == (int)groups.length / 4 * 3;
    text_buffer_truncate(out, start + (ok ? digits * 3 / 4 : 0));
    text_buffer_release(&tidied);
    return ok;
}

void base64_encode(Text bytes, TextBuffer *out)
{
    CHECK(bytes.length < INT32_MAX / 2);
    EVP_EncodeBlock((unsigned char *)text_buffer_extend(out, DIVIDE_UP(bytes.length, 3) * 4),
                    (const unsigned char *)bytes.bytes, (int)bytes.length);
}
