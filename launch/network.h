/* TCP addresses and listening sockets, over IPv4 and IPv6. A host is a name or a numeric address, without brackets. */
#pragma once

#include <netinet/in.h>
#include <stdint.h>

#include "common/arena.h"
#include "common/error.h"

/* The two ends of a connection that was made, as numeric addresses. */
typedef struct {
    char local[INET6_ADDRSTRLEN];
    char remote[INET6_ADDRSTRLEN];
} Route;

char *network_format_address(const char *host, int32_t port, Arena *arena);

bool network_is_numeric(const char *host);
bool network_is_loopback(const char *host);

/* Returns a non-blocking socket, or -1. A NULL host means every interface, and port 0 any free port. A taken port is
 * ERROR_UNAVAILABLE, and an address that this host does not have is ERROR_NOT_FOUND. */
int network_listen(const char *host, int32_t port, Error *error);
int32_t network_port_of(int listener);

/* Connects once and hangs up, to learn whether and how `host` can be reached. */
bool network_find_route(const char *host, int32_t port, Route *route, Error *error);

/* This host's addresses that another host might reach, IPv4 first. */
size_t network_own_hosts(Arena *arena, char ***hosts);
/* Which of another process's network_own_hosts to connect to. Returns NULL when that process is on this host. */
const char *network_choose_host(char *const *hosts, size_t count);
