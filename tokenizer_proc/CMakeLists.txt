sluice_library(sluice_tokenizer_proc FOLDERS api engine generation http upkeep
               USES sluice_common sluice_proto sluice_text sluice_media sluice_template sluice_parsers PkgConfig::crypto
                    PkgConfig::event PkgConfig::xxhash Threads::Threads m)
