sluice_library(sluice_transfer USES sluice_kernels sluice_proto Threads::Threads ${CMAKE_DL_LIBS})
add_subdirectory(ucx)
