add_subdirectory(grammar)
add_subdirectory(transfer)
sluice_library(sluice_tp_worker FOLDERS feed adapters upkeep models speculate step weights
               USES sluice_dp_attention sluice_grammar sluice_transfer sluice_kernels sluice_proto sluice_common PkgConfig::pcre2)
