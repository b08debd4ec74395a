/* Random servers, and random things for their clients to do. */
#pragma once

#include "tests/sim/fake_steward.h"
#include "tests/sim/random.h"

Setup traffic_random_setup(Random *random);
/* May give it media, or prompts that run whole, where its flags allow. A disaggregated server has neither. */
void traffic_choose_model(Random *random, Setup *setup);
/* Submits, cancels, sends a command or begins a change. Returns false, having done nothing, while the last change is
 * under way. New jobs name the prefill server that `routing` does. */
bool traffic_act(Random *random, FakeSteward *steward, const Setup *setup, JobSpec routing);
