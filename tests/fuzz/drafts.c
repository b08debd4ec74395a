/* The files of speculative decoding. */
#include "tests/fuzz/fuzz.h"
#include "tp_worker/speculate/draft_config.h"
#include "tp_worker/speculate/token_map.h"

enum {
    MAPPED_TOKENS = 1000,
};

void fuzz_token_map(Text input)
{
    fuzz_write_file("map.pt", input);
    TokenList tokens = {0};
    bool ok = token_map_load(&tokens, "map.pt", MAPPED_TOKENS, &(Error){0});
    CHECK(!ok || (tokens.count > 0 && tokens.items[0] >= 0 && tokens.items[tokens.count - 1] < MAPPED_TOKENS));
    free(tokens.items);
}

/* An EAGLE3 head's folder has the most in it: a configuration, an index, shards, and a tensor that is read. */
void fuzz_draft(Text input)
{
    fuzz_write_folder(input);
    Options options;
    ModelConfig target;
    char *flags[] = {"--speculative-algorithm=EAGLE3", "--speculative-draft-model-path=" FUZZ_FOLDER};
    CHECK(options_parse(&options, COUNT_OF(flags), flags, &(Error){0}) &&
          model_config_load(&target, "text", &options, &(Error){0}));
    DraftConfig draft;
    if (draft_config_load(&draft, &(DraftSource){&options, &target, "text", FUZZ_FOLDER}, &(Error){0}))
        for (size_t i = 0; i < draft.token_map.count; i++)
            CHECK(draft.token_map.items[i] >= 0 && draft.token_map.items[i] < target.vocabulary_size);
    draft_config_release(&draft);
    options_release(&options);
}
