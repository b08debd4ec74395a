sluice_tests(USES sluice_text)
