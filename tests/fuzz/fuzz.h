/* The fuzz targets. They share one program, which takes --target=NAME and runs in a scratch folder.
 *
 * A target passes if it neither crashes, leaks, hangs nor fails a CHECK. Refusing its input is always allowed. */
#pragma once

#include "common/text.h"

void fuzz_request(Text input);
void fuzz_template(Text input);
void fuzz_reply(Text input);
void fuzz_tokenizer(Text input);
void fuzz_safetensors(Text input);
void fuzz_model_config(Text input);
void fuzz_adapter_config(Text input);
void fuzz_flags(Text input);
void fuzz_scheduler(Text input);
void fuzz_step(Text input);

/* An input's parts are divided by NUL bytes. Takes the next one off `input`. */
Text fuzz_take_part(Text *input);
/* No contents at all remove the file. */
void fuzz_write_file(const char *path, Text contents);
void fuzz_check_json(Text text);
