# The `bundle` target: bundle/ in the build folder, which runs from any place on a bare Ubuntu 24.04 host. Building it
# runs this file again as a script.

# What even the smallest Ubuntu image has, for apt and coreutils. The host keeps these up to date.
set(host_libraries c m dl rt pthread resolv util "stdc\\+\\+" gcc_s crypto ssl gnutls nettle hogweed gmp idn2 z zstd)

function(bundle_run)
    execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(bundle_add source folder)
    get_filename_component(name ${source} NAME)
    set(copy ${bundle}/${folder}/${name})
    bundle_run(${strip} --strip-unneeded -o ${copy} ${source})
    # Other entries stay, so that the CUDA toolkit is still found where the build found it.
    execute_process(COMMAND ${patchelf} --print-rpath ${copy} OUTPUT_VARIABLE paths OUTPUT_STRIP_TRAILING_WHITESPACE)
    string(REPLACE ":" ";" paths "${paths}")
    list(FILTER paths INCLUDE REGEX "^/(usr|opt)/")
    string(JOIN ":" paths "$ORIGIN/../lib" ${paths})
    bundle_run(${patchelf} --set-rpath ${paths} ${copy})
endfunction()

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
    find_program(patchelf patchelf REQUIRED)
    set(bundle ${build}/bundle)
    file(REMOVE_RECURSE ${bundle})
    file(MAKE_DIRECTORY ${bundle}/bin ${bundle}/lib ${bundle}/libexec)

    set(programs ${files})
    list(FILTER programs EXCLUDE REGEX "\\.so$")
    # The modules' own libraries (cuBLAS, NCCL, MPI) are the host's too, so only the programs are searched.
    list(JOIN host_libraries "|" names)
    file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${programs} RESOLVED_DEPENDENCIES_VAR libraries
         PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(${names})\\.so")
    foreach(library ${libraries})
        bundle_add(${library} lib)
    endforeach()
    foreach(file ${files})
        cmake_path(GET file PARENT_PATH folder)
        cmake_path(GET folder FILENAME folder)
        bundle_add(${file} ${folder})
    endforeach()

    file(COPY ${build}/bin/sluice-node DESTINATION ${bundle}/bin)
    file(COPY ${CMAKE_CURRENT_LIST_DIR}/gpu-tests DESTINATION ${bundle}/libexec)
    bundle_gpu_tests(commands)
    file(WRITE ${bundle}/libexec/gpu-tests.txt "${commands}")
    return()
endif()

function(bundle_collect folder)
    get_directory_property(names DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
    foreach(name ${names})
        get_target_property(type ${name} TYPE)
        if(type MATCHES "EXECUTABLE|MODULE_LIBRARY")
            list(APPEND bundle_files $<TARGET_FILE:${name}>)
        endif()
    endforeach()
    get_directory_property(subfolders DIRECTORY ${folder} SUBDIRECTORIES)
    foreach(subfolder ${subfolders})
        bundle_collect(${subfolder})
    endforeach()
    set(bundle_files ${bundle_files} PARENT_SCOPE)
endfunction()

bundle_collect(${PROJECT_SOURCE_DIR})
add_custom_target(
    bundle
    COMMAND ${CMAKE_COMMAND} -Dbuild=${PROJECT_BINARY_DIR} -Dstrip=${CMAKE_STRIP} "-Dfiles=${bundle_files}"
            -P ${CMAKE_CURRENT_LIST_FILE}
    COMMENT "Making ${PROJECT_BINARY_DIR}/bundle"
    VERBATIM)
