find_program(PROTOC_C protoc-c REQUIRED)

file(GLOB schemas CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.proto)
list(TRANSFORM schemas PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE schema_paths)
list(TRANSFORM schemas REPLACE "(.*)\\.proto" "${PROJECT_BINARY_DIR}/\\1.pb-c.c" OUTPUT_VARIABLE generated_sources)
list(TRANSFORM schemas REPLACE "(.*)\\.proto" "${PROJECT_BINARY_DIR}/\\1.pb-c.h" OUTPUT_VARIABLE generated_headers)
add_custom_command(
    OUTPUT ${generated_sources} ${generated_headers}
    COMMAND ${PROTOC_C} --c_out=${PROJECT_BINARY_DIR} ${schemas}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    DEPENDS ${schema_paths})

sluice_library(sluice_proto USES sluice_common PkgConfig::protobuf PkgConfig::zmq PkgConfig::crypto)
target_sources(sluice_proto PRIVATE ${generated_sources})
target_link_libraries(sluice_proto PRIVATE Threads::Threads)
