#include "common/notice.h"

#include <sys/socket.h>

/* A local stream socket passes a write of this size whole or not at all. */
bool notice_send(int channel, const Notice *notice)
{
    return send(channel, notice, sizeof *notice, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof *notice;
}

bool notice_receive(int channel, Notice *notice)
{
    return recv(channel, notice, sizeof *notice, MSG_DONTWAIT) == sizeof *notice;
}
