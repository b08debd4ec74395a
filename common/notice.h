/* What the tokenizer process and its supervisor tell each other, over the socket pair between them.
 *
 * An instance's lives count from 0, and each restart begins the next. A notice names the life that it is about, so one
 * that comes late is told from one about a new fault. */
#pragma once

#include <stdint.h>

#include "common/error.h"

typedef enum {
    NOTICE_SERVING,    /* up: the server is ready for the first time */
    NOTICE_FAULT,      /* up: the instance is silent or cut off, for `reason` */
    NOTICE_RECOVERED,  /* up: the restarted instance takes requests */
    NOTICE_RESTARTING, /* down: the life is over, for `reason`, and another will follow */
} NoticeKind;

typedef struct {
    NoticeKind kind;
    int32_t instance;
    int32_t life;
    Error reason;
} Notice;

/* Neither blocks. A send fails only when the other side is gone or has long stopped reading. */
bool notice_send(int channel, const Notice *notice);
bool notice_receive(int channel, Notice *notice);
