sluice_library(sluice_common FOLDERS options USES PkgConfig::json PkgConfig::yaml Threads::Threads m)
target_compile_definitions(sluice_common PUBLIC SLUICE_VERSION="${PROJECT_VERSION}")
