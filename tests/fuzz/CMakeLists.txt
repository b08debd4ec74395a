# Every build compiles the targets, for the linters. Only one made with SLUICE_FUZZ has libFuzzer to link them to.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(fuzz_targets OBJECT ${sources})
target_link_libraries(fuzz_targets PUBLIC sluice_launch sluice_bench sluice_terminal)

if(SLUICE_FUZZ)
    # No target runs the kernels, which Clang takes minutes to instrument.
    target_compile_options(sluice_kernels_cpu PRIVATE -O0 -fno-sanitize=all)
    add_executable(fuzz)
    target_link_libraries(fuzz PRIVATE fuzz_targets)
    # Clang 14's AddressSanitizer collides with the addresses that newer kernels give to position-independent programs.
    target_link_options(fuzz PRIVATE -fsanitize=fuzzer -no-pie)
    # The functions that stand_in.h replaces.
    foreach(name clock_gettime hub_client_get_json
                 link_bind link_connect link_close link_send link_receive link_wait link_is_lost
                 switchboard_dial switchboard_hang_up switchboard_port switchboard_send switchboard_receive)
        target_link_options(fuzz PRIVATE LINKER:--wrap=${name})
    endforeach()
    set_target_properties(fuzz PROPERTIES LINKER_LANGUAGE C RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
endif()
