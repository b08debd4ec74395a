sluice_library(sluice_common FOLDERS options USES PkgConfig::json PkgConfig::xxhash PkgConfig::yaml Threads::Threads m)
target_compile_definitions(sluice_common PUBLIC SLUICE_VERSION="${PROJECT_VERSION}")
# These round every weight that is quantized at load.
set_source_files_properties(dtype.c weight_codes.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fopenmp-simd")

# The tuned tiles are built in, so that the program needs no file beside it.
file(GLOB tunings CONFIGURE_DEPENDS expert_tuning/*.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${tunings})
set(entries "")
foreach(tuning ${tunings})
    cmake_path(GET tuning FILENAME name)
    file(READ ${tuning} text)
    string(REPLACE "\"" "\\\"" text "${text}")
    string(REGEX REPLACE "[\r\n]" "" text "${text}")
    string(APPEND entries "{\"${name}\", \"${text}\"},\n")
endforeach()
file(CONFIGURE OUTPUT generated/common/expert_tuning.inc CONTENT "${entries}" @ONLY)
target_include_directories(sluice_common PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
