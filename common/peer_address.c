#include "common/peer_address.h"

#include <arpa/inet.h>
#include <stdio.h>

#include "common/arithmetic.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

static bool has_brackets(Text host)
{
    return text_starts_with(host, TEXT("[")) && text_ends_with(host, TEXT("]"));
}

bool peer_address_make(Text host, int32_t port, PeerAddress *address, Error *error)
{
    Text bare = has_brackets(host) ? text_slice(host, 1, host.length - 1) : host;
    address->port = port;
    snprintf(address->host, sizeof address->host, "%.*s", (int)MIN(bare.length, PEER_HOST_BYTES), bare.bytes);
    if (bare.length && strlen(address->host) == bare.length &&
        (strspn(address->host, NAME_CHARACTERS) == bare.length ||
         inet_pton(AF_INET6, address->host, &(struct in6_addr){0}) == 1))
        return true;
    return error_set(error, ERROR_BAD_REQUEST, "\"%.64s\" is not a host name or an IP address.", address->host);
}

bool peer_address_parse(Text text, PeerAddress *address, Error *error)
{
    size_t digits = text.length;
    while (digits > 0 && text.bytes[digits - 1] >= '0' && text.bytes[digits - 1] <= '9')
        digits--;
    int32_t port = 0;
    for (size_t i = digits; i < text.length && port <= UINT16_MAX; i++)
        port = 10 * port + (text.bytes[i] - '0');
    Text host = text_slice(text, 0, digits ? digits - 1 : 0);
    if (port >= 1 && port <= UINT16_MAX && digits && text.bytes[digits - 1] == ':' &&
        (has_brackets(host) || !memchr(host.bytes, ':', host.length)))
        return peer_address_make(host, port, address, error);
    return error_set(error, ERROR_BAD_REQUEST, "'%.*s' is not HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535.",
                     TEXT_ARGUMENTS(text));
}

PeerName peer_address_name(const PeerAddress *address)
{
    PeerName name;
    snprintf(name.text, sizeof name.text, strchr(address->host, ':') ? "[%s]:%d" : "%s:%d", address->host,
             address->port);
    return name;
}
