sluice_tests(USES sluice_transfer)
