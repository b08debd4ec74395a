/* The only size of KV page that the CUDA kernels take. A dry run needs it without loading the module. */
#pragma once

enum {
    CUDA_PAGE_TOKENS = 64,
};
