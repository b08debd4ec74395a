sluice_library(sluice_media USES sluice_common sluice_text PkgConfig::curl PkgConfig::kissfft PkgConfig::png
                                 PkgConfig::sndfile PkgConfig::soxr PkgConfig::turbojpeg PkgConfig::webp m)
set_source_files_properties(resize.c PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
