#include "launch/draft_folder.h"

#include "common/speculation.h"
#include "launch/hub/hub.h"

bool draft_folder_resolve(const Options *options, char **folder, Error *error)
{
    HubRequest draft = {options->speculative_draft_model_path, options->speculative_draft_model_revision,
                        options->download_dir, .needs_weights = !speculation_has_dummy_draft(options)};
    return !draft.name || (*folder = hub_resolve(&draft, error)) ||
           error_prefix(error, "--speculative-draft-model-path");
}
