sluice_library(sluice_client USES sluice_common PkgConfig::curl)
