sluice_tests(USES sluice_launch)
