sluice_library(sluice_template FOLDERS jinja USES sluice_common PkgConfig::utf8proc)
