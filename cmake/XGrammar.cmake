# XGrammar, the engine behind structured output, as the target XGrammar::XGrammar.
#
# No distribution packages it, so the first build that needs it runs this file again as a script, which fetches the
# source package with pip and compiles it. That takes a minute or two, so the result is kept outside the build folder.

set(xgrammar_version 0.2.9)
set(xgrammar_sha256 87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90)
# Link-time optimization would add half a minute to each of our links. Its messages go through xgrammar.cc.
set(xgrammar_options "-O2 -fno-lto -w -DXGRAMMAR_LOG_CUSTOMIZE=1")

function(xgrammar_run)
    execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
    if(NOT status EQUAL 0)
        list(JOIN ARGN " " command)
        message(FATAL_ERROR "XGrammar: `${command}` failed (${status}). ${advice}\n${output}")
    endif()
endfunction()

function(xgrammar_unpack work)
    if(NOT archive)
        set(advice "Install python3-pip, or give the source package as -DSLUICE_XGRAMMAR_ARCHIVE=FILE.")
        file(WRITE ${work}/requirements.txt "xgrammar==${xgrammar_version} --hash=sha256:${xgrammar_sha256}\n")
        xgrammar_run(python3 -m pip download --no-deps --no-binary xgrammar --dest ${work} -r ${work}/requirements.txt)
        set(archive ${work}/xgrammar-${xgrammar_version}.tar.gz)
    endif()
    file(SHA256 ${archive} found)
    if(NOT found STREQUAL xgrammar_sha256)
        message(FATAL_ERROR "${archive} is not XGrammar ${xgrammar_version}'s source package: its SHA-256 is ${found}.")
    endif()
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${work})
endfunction()

function(xgrammar_build prefix)
    message(STATUS "Building XGrammar ${xgrammar_version} into ${prefix}")
    set(work ${prefix}.work)
    file(REMOVE_RECURSE ${work})
    xgrammar_unpack(${work})
    # Its own settings override -D options, but it reads this file.
    file(WRITE ${work}/build/config.cmake
         "set(XGRAMMAR_BUILD_PYTHON_BINDINGS OFF CACHE BOOL \"\")\nadd_compile_options(${xgrammar_options})\n")
    xgrammar_run(${CMAKE_COMMAND} -S ${work}/xgrammar-${xgrammar_version} -B ${work}/build -G ${generator}
                 -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_COMPILER=${compiler} -DCMAKE_INSTALL_LIBDIR=lib)
    cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
    xgrammar_run(${CMAKE_COMMAND} --build ${work}/build --parallel ${cores})
    xgrammar_run(${CMAKE_COMMAND} --install ${work}/build --prefix ${work}/installed)
    file(RENAME ${work}/installed ${prefix})
    file(REMOVE_RECURSE ${work})
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
    file(LOCK ${prefix}.lock)
    if(NOT EXISTS ${prefix})
        xgrammar_build(${prefix})
    endif()
    file(COPY ${prefix}/ DESTINATION ${destination})
    file(TOUCH ${destination}/lib/libxgrammar.a)
    return()
endif()

if(DEFINED ENV{XDG_CACHE_HOME})
    set(default_cache $ENV{XDG_CACHE_HOME}/sluice)
elseif(DEFINED ENV{HOME})
    set(default_cache $ENV{HOME}/.cache/sluice)
else()
    set(default_cache ${PROJECT_BINARY_DIR}/cache)
endif()
set(SLUICE_XGRAMMAR_CACHE ${default_cache} CACHE PATH "Where the compiled XGrammar is kept for all build folders")
set(SLUICE_XGRAMMAR_ARCHIVE "" CACHE FILEPATH "A local xgrammar-${xgrammar_version}.tar.gz, for hosts with no network")

string(SHA256 recipe "${CMAKE_SYSTEM_PROCESSOR} ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} ${xgrammar_options}")
string(SUBSTRING ${recipe} 0 12 recipe)
set(installed ${PROJECT_BINARY_DIR}/xgrammar)
add_custom_command(
    OUTPUT ${installed}/lib/libxgrammar.a
    COMMAND ${CMAKE_COMMAND} -Dprefix=${SLUICE_XGRAMMAR_CACHE}/xgrammar-${xgrammar_version}-${recipe}
            -Ddestination=${installed} -Darchive=${SLUICE_XGRAMMAR_ARCHIVE} -Dcompiler=${CMAKE_CXX_COMPILER}
            -Dgenerator=${CMAKE_GENERATOR} -P ${CMAKE_CURRENT_LIST_FILE}
    DEPENDS ${CMAKE_CURRENT_LIST_FILE}
    COMMENT "Providing XGrammar ${xgrammar_version}"
    VERBATIM)
add_custom_target(xgrammar DEPENDS ${installed}/lib/libxgrammar.a)

file(MAKE_DIRECTORY ${installed}/include)
add_library(XGrammar::XGrammar STATIC IMPORTED GLOBAL)
set_target_properties(XGrammar::XGrammar PROPERTIES IMPORTED_LOCATION ${installed}/lib/libxgrammar.a
                                                    INTERFACE_INCLUDE_DIRECTORIES ${installed}/include)
add_dependencies(XGrammar::XGrammar xgrammar)
