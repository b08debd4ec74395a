# UCX is a module that a worker loads at run time, and only to move KV between servers.

pkg_check_modules(ucx QUIET IMPORTED_TARGET ucx>=1.12)
if(NOT ucx_FOUND)
    message(STATUS "No UCX found: building without the RDMA transport")
    return()
endif()

add_library(sluice_ucx MODULE module.c)
target_link_libraries(sluice_ucx PRIVATE sluice_common PkgConfig::ucx)
target_link_options(sluice_ucx PRIVATE LINKER:--exclude-libs,ALL LINKER:--as-needed)
add_dependencies(sluice_transfer sluice_ucx)
