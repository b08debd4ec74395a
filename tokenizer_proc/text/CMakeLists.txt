sluice_library(sluice_text USES sluice_common PkgConfig::crypto PkgConfig::pcre2 PkgConfig::utf8proc)
target_compile_definitions(sluice_text PRIVATE PCRE2_CODE_UNIT_WIDTH=8)
