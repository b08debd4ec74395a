# Each program takes the device as an argument, so these are not declared with sluice_tests.
find_package(OpenMP REQUIRED COMPONENTS C)

file(GLOB programs CONFIGURE_DEPENDS *_test.c)
file(GLOB support CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM support ${programs})
add_library(ops_test_support STATIC ${support})
target_link_libraries(ops_test_support PUBLIC sluice_kernels PkgConfig::cmocka OpenMP::OpenMP_C m)

foreach(program ${programs})
    get_filename_component(name ${program} NAME_WE)
    add_executable(${name} ${program})
    set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
    target_link_libraries(${name} PRIVATE ops_test_support)

    add_test(NAME ${name}_cpu COMMAND ${name} cpu $<$<BOOL:${SLUICE_SANITIZE}>:--quick> COMMAND_EXPAND_LISTS)
    set_tests_properties(${name}_cpu PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
    add_test(NAME ${name}_cuda COMMAND ${name} cuda)
    set_tests_properties(${name}_cuda PROPERTIES LABELS gpu SKIP_RETURN_CODE 77 RESOURCE_LOCK gpu)
endforeach()
