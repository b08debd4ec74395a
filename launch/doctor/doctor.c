#include "launch/doctor/doctor.h"

#include <stdio.h>

#include "common/command_flags.h"
#include "launch/doctor/checks.h"

static const char usage[] = "Usage: sluice doctor [FLAGS]\n\n"
                            "Checks the driver, GPUs, NCCL, MPI, memory, limits and folders of this host, and says\n"
                            "how to mend what is wrong. The exit status is 1 if it finds a problem.";

int doctor_main(int count, char **arguments)
{
    int32_t wanted_gpus = 0;
    CommandFlags flags = {0};
    array_push(&flags, (CommandFlag){"gpus", "Fewer usable GPUs than this are a problem. Without it, the CPU will do.",
                                     .integer = &wanted_gpus});
    int status;
    if (!command_flags_parse(&flags, usage, count, arguments, NULL, &status))
        return status;

    Findings findings = {0};
    printf("Sluice " SLUICE_VERSION " on this host:\n\n");
    check_gpus(&findings, wanted_gpus);
    check_fabric(&findings);
    check_host(&findings);
    findings_sum_up(&findings);
    return fflush(stdout) != 0 || findings.counts[VERDICT_PROBLEM] ? EXIT_FAILURE : EXIT_SUCCESS;
}
