#include "tp_worker/errand.h"

static void *run(void *argument)
{
    Errand *errand = argument;
    errand->ok = errand->work(errand->context, &errand->error);
    errand->has_ended = true;
    return NULL;
}

void errand_start(Errand *errand, ErrandWork *work, void *context)
{
    CHECK(!errand->is_out);
    errand->is_out = true;
    errand->has_ended = false;
    errand->work = work;
    errand->context = context;
    CHECK(pthread_create(&errand->thread, NULL, run, errand) == 0);
}

bool errand_is_back(const Errand *errand)
{
    return errand->is_out && errand->has_ended;
}

bool errand_finish(Errand *errand, Error *error)
{
    if (!errand->is_out)
        return true;
    pthread_join(errand->thread, NULL);
    errand->is_out = false;
    if (!errand->ok)
        *error = errand->error;
    return errand->ok;
}
