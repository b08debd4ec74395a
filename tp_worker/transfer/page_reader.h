/* A decode rank's mover: carries out the scheduler's Copy orders, through a tap to each prefill rank that holds some of
 * this rank's heads. When a tap fails, its whole source is given up, and the scheduler is told. */
#pragma once

#include "proto/transfer.pb-c.h"
#include "tp_worker/transfer/dock.h"

typedef struct PageReader PageReader;

/* The message is valid during the call. */
typedef void MoverReport(void *context, Pb__FromMover *message);

PageReader *page_reader_create(Dock *dock, MoverReport *report, void *context);
void page_reader_destroy(PageReader *reader);

void page_reader_obey(PageReader *reader, const Pb__ToMover *order, int64_t now_ns);
/* Takes whatever has come. Call it after each order, and at least once a heartbeat. */
void page_reader_advance(PageReader *reader, int64_t now_ns);
