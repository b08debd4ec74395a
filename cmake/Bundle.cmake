# The `bundle` target: bundle/ in the build folder, which is the tarball's contents and the C tests. Building it runs
# this file again as a script.

# The commands of the tests labelled gpu, as lines of shell.
function(bundle_gpu_tests result)
    execute_process(COMMAND ${CMAKE_CTEST_COMMAND} --test-dir ${build} -L gpu --show-only=json-v1
                    OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
    string(JSON count LENGTH "${listing}" tests)
    set(test 0)
    while(test LESS count)
        string(JSON command GET "${listing}" tests ${test} command)
        string(REPLACE "${build}/libexec/" "./" command "${command}")
        string(REGEX MATCHALL "\"[^\"]*\"" words "${command}")
        list(JOIN words " " words)
        string(APPEND lines "${words}\n")
        math(EXPR test "${test} + 1")
    endwhile()
    set(${result} "${lines}" PARENT_SCOPE)
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
    cmake_policy(VERSION 3.22)
    set(bundle ${build}/bundle)
    file(REMOVE_RECURSE ${bundle})
    foreach(component server libraries tests)
        execute_process(COMMAND ${CMAKE_COMMAND} --install ${build} --prefix ${bundle} --component ${component} --strip
                        OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
    endforeach()
    bundle_gpu_tests(commands)
    file(WRITE ${bundle}/libexec/gpu-tests.txt "${commands}")
    return()
endif()

add_custom_target(
    bundle
    COMMAND ${CMAKE_COMMAND} -Dbuild=${PROJECT_BINARY_DIR} -P ${CMAKE_CURRENT_LIST_FILE}
    COMMENT "Making ${PROJECT_BINARY_DIR}/bundle"
    VERBATIM)
add_dependencies(bundle sluice ${test_programs})
