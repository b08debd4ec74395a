sluice_library(sluice_hub USES sluice_common PkgConfig::curl PkgConfig::crypto)
