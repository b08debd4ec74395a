/* Random servers, and random things for their clients to do. */
#pragma once

#include "tests/sim/random.h"
#include "tests/sim/simulation.h"

Setup traffic_random_setup(Random *random);
/* Submits, cancels or sends a command. New jobs name the prefill server that `routing` does. */
void traffic_act(Random *random, Simulation *simulation, const Setup *setup, JobSpec routing);
