sluice_tests(USES sluice_scheduler_proc Threads::Threads)
