sluice_library(sluice_terminal FOLDERS batch chat USES sluice_client PkgConfig::edit PkgConfig::xxhash)
