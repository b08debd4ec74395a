# CPack's settings. It reads PackageFormats.cmake for each format, once the programs are built.

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/PackageFormats.cmake)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_FILE_NAME sluice-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Sluice project" CACHE STRING "The Maintainer field of the .deb")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "server for large language models")
set(CPACK_PACKAGE_DESCRIPTION "Sluice takes SGLang's flags, and answers its HTTP API, OpenAI's and Anthropic's.
It runs on NVIDIA GPUs or on the CPU, on one host or several.")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_SLUICE_BUILD ${PROJECT_BINARY_DIR})

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)

# Only the modules need these, and a module is loaded only when it is used.
set(suggested "")
if(TARGET sluice_cuda)
    get_directory_property(release DIRECTORY kernels/cuda DEFINITION release)
    string(REPLACE "." "-" release ${release})
    list(APPEND suggested libcublas-${release} libnccl2)
endif()
if(TARGET sluice_mpi)
    list(APPEND suggested openmpi-bin)
endif()
if(TARGET sluice_ucx)
    list(APPEND suggested libucx0)
endif()
list(JOIN suggested ", " CPACK_DEBIAN_PACKAGE_SUGGESTS)

include(CPack)
