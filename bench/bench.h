/* `sluice bench NAME`. Each entry point takes the arguments that follow its name, prints its own help and errors, and
 * returns the exit status: 0, 1 for a failure, or 2 for bad flags. */
#pragma once

int bench_main(int count, char **arguments);

int bench_offline_main(int count, char **arguments);
int bench_serve_main(int count, char **arguments);
int bench_plot_main(int count, char **arguments);
int bench_kernels_main(int count, char **arguments);
int bench_scheduler_main(int count, char **arguments);
int bench_tune_moe_main(int count, char **arguments);
int bench_transfer_main(int count, char **arguments);
int bench_tokenizer_main(int count, char **arguments);
