sluice_tests(USES sluice_comm Threads::Threads)
