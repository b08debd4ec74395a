sluice_tests(USES sluice_common)
