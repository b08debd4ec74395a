sluice_tests(USES sluice_grammar)
