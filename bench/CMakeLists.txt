sluice_library(sluice_bench USES sluice_text sluice_template sluice_hub sluice_kernels sluice_scheduler_proc
                                 sluice_transfer sluice_client)
