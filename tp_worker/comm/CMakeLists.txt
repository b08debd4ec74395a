sluice_library(sluice_comm USES sluice_proto)
