sluice_tests(USES sluice_proto)
