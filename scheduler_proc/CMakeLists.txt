sluice_library(sluice_scheduler_proc USES sluice_proto PkgConfig::xxhash)
