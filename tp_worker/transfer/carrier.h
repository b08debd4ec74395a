/* Carries tagged buffers of host memory to other processes, beside ZeroMQ and over RDMA where there is any. It is UCX,
 * in a module that is loaded at run time, so the program starts on a host without it. It belongs to one thread at a
 * time, and nothing here blocks. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/text.h"

#define CARRIER_MODULE_FILE "libsluice_ucx.so"

typedef struct Carrier Carrier;
typedef struct Route Route;

typedef enum {
    HAUL_UNDER_WAY,
    HAUL_DONE,
    HAUL_FAILED,
} HaulStatus;

/* A send or a receive. It and its bytes must stay where they are until it is no longer under way. */
typedef struct {
    HaulStatus status;
    uint64_t tag;
    void *bytes;
    size_t length;
    void *request;
} Haul;

struct Carrier {
    Text address;
    int descriptor;

    void (*destroy)(Carrier *carrier);
    Route *(*connect)(Carrier *carrier, Text address, Error *error);
    /* Its sends that are under way will fail. */
    void (*disconnect)(Carrier *carrier, Route *route);

    void (*send)(Carrier *carrier, Route *route, Haul *haul);
    void (*receive)(Carrier *carrier, Haul *haul);
    /* Of a receive. It may still be under way afterwards. */
    void (*cancel)(Carrier *carrier, Haul *haul);

    /* Moves the hauls on. Returns whether it is safe to sleep until the descriptor signals. */
    bool (*advance)(Carrier *carrier);
};

/* The module's one symbol. */
typedef Carrier *CarrierCreate(Error *error);
__attribute__((visibility("default"))) CarrierCreate ucx_carrier_create;

Carrier *carrier_open(Error *error);
bool carrier_finds_rdma(void);
