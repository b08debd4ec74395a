sluice_library(sluice_tokenizer_proc FOLDERS api engine generation http upkeep
               USES sluice_common sluice_proto sluice_text sluice_media sluice_template sluice_parsers PkgConfig::crypto
                    PkgConfig::event PkgConfig::xxhash Threads::Threads m)

# The console's files are built in, so that the program needs none beside it.
file(GLOB pages CONFIGURE_DEPENDS ../console/*.html ../console/*.css ../console/*.js ../console/*.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
set(entries "")
foreach(page ${pages})
    cmake_path(GET page FILENAME name)
    file(READ ${page} digits HEX)
    string(REGEX REPLACE ".." "\\\\x\\0" escapes "${digits}")
    string(APPEND entries "{\"${name}\", \"${escapes}\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/tokenizer_proc/console_files.inc CONTENT "${entries}" @ONLY)
target_include_directories(sluice_tokenizer_proc PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
