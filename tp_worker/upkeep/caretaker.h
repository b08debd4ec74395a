/* Carries out the orders of upkeep.proto on one rank. A function that returns false ends the worker. */
#pragma once

#include "proto/worker.pb-c.h"
#include "tp_worker/rank.h"

typedef struct Caretaker Caretaker;

typedef bool CaretakerOutlet(void *context, const Pb__FromWorker *message, Error *error);

/* The rank must be complete, and outlast it. */
Caretaker *caretaker_create(const Rank *rank, CaretakerOutlet *outlet, void *context);
void caretaker_destroy(Caretaker *caretaker);

/* The scheduler gives an order that writes or frees what steps read only while no step is in flight. */
bool caretaker_obey(Caretaker *caretaker, const Pb__Upkeep *order, Error *error);

/* While work goes on in the background, poll from time to time, which answers for what has ended. */
bool caretaker_is_busy(const Caretaker *caretaker);
bool caretaker_poll(Caretaker *caretaker, Error *error);
