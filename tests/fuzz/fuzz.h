/* The fuzz targets. They share one program, which takes --target=NAME and runs in a scratch folder.
 *
 * A target passes if it neither crashes, leaks, hangs nor fails a CHECK. Refusing its input is always allowed. */
#pragma once

#include "common/text.h"

void fuzz_request(Text input);
void fuzz_encoder_request(Text input);
void fuzz_image(Text input);
void fuzz_audio(Text input);
void fuzz_template(Text input);
void fuzz_reply(Text input);
void fuzz_tokenizer(Text input);
void fuzz_safetensors(Text input);
void fuzz_model_config(Text input);
void fuzz_adapter_config(Text input);
void fuzz_flags(Text input);
void fuzz_chat_files(Text input);
void fuzz_draft(Text input);
void fuzz_token_map(Text input);
void fuzz_expert_tuning(Text input);
void fuzz_structural_tag(Text input);
void fuzz_dataset(Text input);
void fuzz_batch(Text input);
void fuzz_hub(Text input);
void fuzz_events(Text input);
void fuzz_outputs(Text input);
void fuzz_scheduler(Text input);
void fuzz_step(Text input);
void fuzz_supervisors(Text input);
void fuzz_peers(Text input);
void fuzz_pages(Text input);

/* An input's parts are divided by NUL bytes. Takes the next one off `input`. */
Text fuzz_take_part(Text *input);
/* No contents at all remove the file. */
void fuzz_write_file(const char *path, Text contents);
/* `input` is a header, which is given its length, if it starts as one does. Zeros follow. Returns the file's size. */
size_t fuzz_write_safetensors(const char *path, Text input);
/* The parts are a file's name and its contents, by turns. */
#define FUZZ_FOLDER "folder"
void fuzz_write_folder(Text input);
void fuzz_check_json(Text text);
