sluice_tests(USES sluice_tp_worker)
