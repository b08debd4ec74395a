sluice_library(sluice_kernels USES sluice_kernels_cpu sluice_common ${CMAKE_DL_LIBS})
