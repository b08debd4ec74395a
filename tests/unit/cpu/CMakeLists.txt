sluice_tests(USES sluice_kernels_cpu)
