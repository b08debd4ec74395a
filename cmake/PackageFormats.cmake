# How the two packages differ: the .deb depends on the program's libraries, and the tarball carries them.

set(CPACK_INSTALL_CMAKE_PROJECTS "${CPACK_SLUICE_BUILD}" sluice server /)
if(NOT CPACK_GENERATOR STREQUAL "DEB")
    list(APPEND CPACK_INSTALL_CMAKE_PROJECTS "${CPACK_SLUICE_BUILD}" sluice libraries /)
    return()
endif()

# CPack's own call of dpkg-shlibdeps would search the modules too, and so require MPI, UCX and cuBLAS.
set(scratch "${CPACK_SLUICE_BUILD}/shlibdeps")
file(WRITE "${scratch}/debian/control" "")
execute_process(COMMAND dpkg-shlibdeps -O --warnings=0 "${CPACK_SLUICE_BUILD}/bin/sluice"
                WORKING_DIRECTORY "${scratch}" RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE problem)
if(NOT status EQUAL 0 OR NOT output MATCHES "shlibs:Depends=([^\n]+)")
    message(FATAL_ERROR "A .deb needs dpkg-shlibdeps, from dpkg-dev, and that failed (${status}).\n${problem}")
endif()
set(CPACK_DEBIAN_PACKAGE_DEPENDS "${CMAKE_MATCH_1}, ca-certificates")
