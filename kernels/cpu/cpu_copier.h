#pragma once

#include "kernels/backend.h"

Copier *cpu_copier_open(Backend *backend, Error *error);
