#include "launch/network.h"

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>

#include "common/memory.h"

enum {
    CONNECT_SECONDS = 2,
    OWN_HOSTS_MAX = 64,
};

static const int families[] = {AF_INET, AF_INET6};

char *network_format_address(const char *host, int32_t port, Arena *arena)
{
    return arena_format(arena, strchr(host, ':') ? "[%s]:%d" : "%s:%d", host, port);
}

bool network_is_numeric(const char *host)
{
    struct in6_addr address;
    return inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1;
}

bool network_is_loopback(const char *host)
{
    Text name = text_of(host);
    return text_is(name, "localhost") || text_is(name, "::1") ||
           (network_is_numeric(host) && text_starts_with(name, TEXT("127.")));
}

static struct addrinfo *resolve(const char *host, int32_t port, Error *error)
{
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *found = NULL;
    int status = getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (status == 0)
        return found;
    error_write(error, ERROR_BAD_REQUEST, "Cannot resolve the host name '%s': %s.", host, gai_strerror(status));
    return NULL;
}

static int close_keeping_errno(int descriptor)
{
    int cause = errno;
    close(descriptor);
    errno = cause;
    return -1;
}

static int listen_at(const struct addrinfo *address)
{
    int listener = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener < 0)
        return -1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (address->ai_family == AF_INET6)
        setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    if (bind(listener, address->ai_addr, address->ai_addrlen) != 0 || listen(listener, UINT16_MAX) != 0)
        return close_keeping_errno(listener);
    return listener;
}

static int listen_on_host(const char *host, int32_t port, Error *error)
{
    struct addrinfo *found = resolve(host, port, error);
    if (!found)
        return -1;
    const struct addrinfo *chosen = found;
    while (chosen && chosen->ai_family != AF_INET)
        chosen = chosen->ai_next;
    int listener = listen_at(chosen ? chosen : found);
    if (listener < 0 && errno == EADDRINUSE)
        error_write(error, ERROR_UNAVAILABLE, "Port %d on %s is already in use.", port, host);
    else if (listener < 0)
        error_write(error, errno == EADDRNOTAVAIL || errno == EAFNOSUPPORT ? ERROR_NOT_FOUND : ERROR_SYSTEM,
                    "Cannot listen on port %d of %s: %s.", port, host, strerror(errno));
    freeaddrinfo(found);
    return listener;
}

int network_listen(const char *host, int32_t port, Error *error)
{
    int listener = listen_on_host(host ? host : "::", port, error);
    bool lacks_ipv6 = listener < 0 && !host && error->kind == ERROR_NOT_FOUND;
    return lacks_ipv6 ? listen_on_host("0.0.0.0", port, error) : listener;
}

int32_t network_port_of(int listener)
{
    struct sockaddr_in6 address = {0}; /* both families keep the port in the same place */
    CHECK(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    return ntohs(address.sin6_port);
}

static Text bytes_of(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET)
        return (Text){(const char *)&((const struct sockaddr_in *)address)->sin_addr, sizeof(struct in_addr)};
    return (Text){(const char *)&((const struct sockaddr_in6 *)address)->sin6_addr, sizeof(struct in6_addr)};
}

static void write_numeric(const struct sockaddr *address, char *host)
{
    inet_ntop(address->sa_family, bytes_of(address).bytes, host, INET6_ADDRSTRLEN);
}

static bool try_route(const struct addrinfo *address, Route *route)
{
    int connection = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0)
        return false;
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){CONNECT_SECONDS, 0}, sizeof(struct timeval));
    struct sockaddr_storage local = {0};
    bool connected = connect(connection, address->ai_addr, address->ai_addrlen) == 0 &&
                     getsockname(connection, (struct sockaddr *)&local, &(socklen_t){sizeof local}) == 0;
    if (connected) {
        write_numeric((struct sockaddr *)&local, route->local);
        write_numeric(address->ai_addr, route->remote);
    }
    close_keeping_errno(connection);
    return connected;
}

bool network_find_route(const char *host, int32_t port, Route *route, Error *error)
{
    struct addrinfo *found = resolve(host, port, error);
    if (!found)
        return false;
    const struct addrinfo *address = found;
    while (address && !try_route(address, route))
        address = address->ai_next;
    if (!address)
        error_write(error, ERROR_UNAVAILABLE, "%s.", strerror(errno == EINPROGRESS ? ETIMEDOUT : errno));
    freeaddrinfo(found);
    return address != NULL;
}

static bool is_reachable(const struct ifaddrs *interface, int family)
{
    if (!interface->ifa_addr || !interface->ifa_netmask || interface->ifa_addr->sa_family != family ||
        (interface->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP)
        return false;
    return family == AF_INET || !IN6_IS_ADDR_LINKLOCAL(&((struct sockaddr_in6 *)interface->ifa_addr)->sin6_addr);
}

size_t network_own_hosts(Arena *arena, char ***hosts)
{
    *hosts = ARENA_ARRAY(arena, char *, OWN_HOSTS_MAX);
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return 0;
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        for (struct ifaddrs *interface = interfaces; interface; interface = interface->ifa_next) {
            if (count == OWN_HOSTS_MAX || !is_reachable(interface, families[i]))
                continue;
            (*hosts)[count] = ARENA_ARRAY(arena, char, INET6_ADDRSTRLEN);
            write_numeric(interface->ifa_addr, (*hosts)[count++]);
        }
    }
    freeifaddrs(interfaces);
    return count;
}

typedef enum {
    DISTANCE_NONE, /* one of this host's own; bridges such as docker0 have the same address on every host */
    DISTANCE_SAME_SUBNET,
    DISTANCE_ROUTED,
} Distance;

static bool in_subnet(const char *address, Text own, Text mask)
{
    for (size_t i = 0; i < own.length; i++)
        if ((address[i] ^ own.bytes[i]) & mask.bytes[i])
            return false;
    return true;
}

static Distance distance_to(const char *host, const struct ifaddrs *interfaces)
{
    int family = strchr(host, ':') ? AF_INET6 : AF_INET;
    char address[sizeof(struct in6_addr)] = {0};
    inet_pton(family, host, address);
    Distance distance = DISTANCE_ROUTED;
    for (const struct ifaddrs *interface = interfaces; interface; interface = interface->ifa_next) {
        if (!is_reachable(interface, family))
            continue;
        Text own = bytes_of(interface->ifa_addr);
        if (memcmp(address, own.bytes, own.length) == 0)
            return DISTANCE_NONE;
        if (in_subnet(address, own, bytes_of(interface->ifa_netmask)))
            distance = DISTANCE_SAME_SUBNET;
    }
    return distance;
}

const char *network_choose_host(char *const *hosts, size_t count)
{
    struct ifaddrs *interfaces = NULL;
    getifaddrs(&interfaces);
    const char *chosen = NULL;
    for (Distance wanted = DISTANCE_SAME_SUBNET; wanted <= DISTANCE_ROUTED; wanted++)
        for (size_t i = 0; i < count && !chosen; i++)
            if (distance_to(hosts[i], interfaces) == wanted)
                chosen = hosts[i];
    freeifaddrs(interfaces);
    return chosen;
}
