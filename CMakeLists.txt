cmake_minimum_required(VERSION 3.22)
project(sluice VERSION 0.1.0 LANGUAGES C)

option(SLUICE_TESTS "Build the tests" ON)
option(SLUICE_WERROR "Treat compiler warnings as errors" OFF)
option(SLUICE_SANITIZE "Build host code with AddressSanitizer and UBSan" OFF)
option(SLUICE_FUZZ "Build the fuzzer; needs Clang and SLUICE_SANITIZE" OFF)
set(SLUICE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF or AUTO")

include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)
if(SLUICE_TESTS)
    enable_testing()
endif()

foreach(folder common proto kernels kernels/cpu kernels/cuda dp_attention tokenizer_proc/text
               tokenizer_proc/template tokenizer_proc/media tokenizer_proc/parsers tokenizer_proc scheduler_proc tp_worker/comm tp_worker
               launch/hub client terminal bench launch)
    if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
        add_subdirectory(${folder})
    endif()
endforeach()
if(SLUICE_TESTS)
    add_subdirectory(tests)
endif()
include(cmake/Install.cmake)
include(cmake/Package.cmake)
include(cmake/Bundle.cmake)
