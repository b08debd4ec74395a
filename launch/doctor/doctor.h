/* `sluice doctor`: checks a host for what a server needs, and says how to mend what is wrong. It changes no setting. */
#pragma once

int doctor_main(int count, char **arguments);
