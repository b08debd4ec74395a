#include "proto/link_guard.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <zmq.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"

#define ZAP_ENDPOINT "inproc://zeromq.zap.01"
#define MONITOR_ENDPOINT "inproc://monitor"
#define REFUSAL_LOG_INTERVAL_NS (10 * NS_PER_SECOND) /* a refused peer tries again ten times a second */

enum {
    KEY_TEXT_BYTES = 41,
    KEY_DERIVATION_ROUNDS = 10000,
    HANDSHAKE_FAILURES = ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL | ZMQ_EVENT_HANDSHAKE_FAILED_AUTH,
};

/* The frames of an authentication request (ZeroMQ RFC 27). */
enum {
    ZAP_VERSION,
    ZAP_REQUEST_ID,
    ZAP_DOMAIN,
    ZAP_ADDRESS,
    ZAP_IDENTITY,
    ZAP_MECHANISM,
    ZAP_CLIENT_KEY,
    ZAP_FRAME_COUNT,
};

typedef struct {
    uint8_t bytes[256];
    size_t length;
} Frame;

struct LinkGuard {
    char *endpoint;
    uint8_t client_key[LINK_KEY_BYTES];
    void *monitor;
    void *authenticator; /* NULL unless the socket binds with a secret */
    pthread_t thread;
    bool was_established;
    int64_t next_log_ns;
    atomic_bool saw_loss;
};

bool link_guard_derive_keys(const char *secret, bool binds, LinkKeys *keys)
{
    const char *role = binds ? "sluice link server" : "sluice link client";
    char secret_text[KEY_TEXT_BYTES];
    char public_text[KEY_TEXT_BYTES];
    return PKCS5_PBKDF2_HMAC(secret, (int)strlen(secret), (const unsigned char *)role, (int)strlen(role),
                             KEY_DERIVATION_ROUNDS, EVP_sha256(), LINK_KEY_BYTES, keys->secret_key) &&
           zmq_z85_encode(secret_text, keys->secret_key, LINK_KEY_BYTES) &&
           zmq_curve_public(public_text, secret_text) == 0 && zmq_z85_decode(keys->public_key, public_text);
}

static bool set_key(void *socket, int option, const uint8_t *key)
{
    return zmq_setsockopt(socket, option, key, LINK_KEY_BYTES) == 0;
}

static bool encrypt_socket(LinkGuard *guard, void *socket, const char *secret, bool binds)
{
    LinkKeys server;
    LinkKeys client;
    if (!link_guard_derive_keys(secret, true, &server) || !link_guard_derive_keys(secret, false, &client))
        return false;
    memcpy(guard->client_key, client.public_key, LINK_KEY_BYTES);
    if (binds)
        return zmq_setsockopt(socket, ZMQ_CURVE_SERVER, &(int){1}, sizeof(int)) == 0 &&
               set_key(socket, ZMQ_CURVE_SECRETKEY, server.secret_key);
    return set_key(socket, ZMQ_CURVE_SERVERKEY, server.public_key) &&
           set_key(socket, ZMQ_CURVE_PUBLICKEY, client.public_key) &&
           set_key(socket, ZMQ_CURVE_SECRETKEY, client.secret_key);
}

/* Reads a whole message and keeps its first `count` frames. One that is too long to keep reads as empty. */
static bool receive_frames(void *socket, Frame *frames, size_t count)
{
    memset(frames, 0, count * sizeof *frames);
    int more = 1;
    for (size_t i = 0; more; i++) {
        Frame frame;
        int length = zmq_recv(socket, frame.bytes, sizeof frame.bytes, ZMQ_DONTWAIT);
        if (length < 0 || zmq_getsockopt(socket, ZMQ_RCVMORE, &more, &(size_t){sizeof more}) != 0)
            return false;
        frame.length = (size_t)length;
        if (i < count && frame.length <= sizeof frame.bytes)
            frames[i] = frame;
    }
    return true;
}

static void authenticate(LinkGuard *guard)
{
    Frame request[ZAP_FRAME_COUNT];
    if (!receive_frames(guard->authenticator, request, COUNT_OF(request)))
        return;
    const Frame *key = &request[ZAP_CLIENT_KEY];
    bool allowed = key->length == LINK_KEY_BYTES && CRYPTO_memcmp(key->bytes, guard->client_key, LINK_KEY_BYTES) == 0;

    void *socket = guard->authenticator;
    zmq_send(socket, "1.0", 3, ZMQ_SNDMORE);
    zmq_send(socket, request[ZAP_REQUEST_ID].bytes, request[ZAP_REQUEST_ID].length, ZMQ_SNDMORE);
    zmq_send(socket, allowed ? "200" : "400", 3, ZMQ_SNDMORE);
    zmq_send(socket, "", 0, ZMQ_SNDMORE); /* status text */
    zmq_send(socket, "", 0, ZMQ_SNDMORE); /* user */
    zmq_send(socket, "", 0, 0);           /* metadata */
}

static void note_event(LinkGuard *guard)
{
    Frame frame;
    uint16_t event;
    if (!receive_frames(guard->monitor, &frame, 1))
        return;
    memcpy(&event, frame.bytes, sizeof event);

    if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
        guard->was_established = true;
    } else if (event == ZMQ_EVENT_DISCONNECTED && guard->was_established) {
        atomic_store(&guard->saw_loss, true);
    } else if ((event & HANDSHAKE_FAILURES) && clock_now_ns() >= guard->next_log_ns) {
        guard->next_log_ns = clock_now_ns() + REFUSAL_LOG_INTERVAL_NS;
        log_warning("Refused a peer at %s: it does not hold the same secret. Every node needs the same "
                    "SLUICE_CLUSTER_KEY.",
                    guard->endpoint);
    }
}

static void close_sockets(LinkGuard *guard)
{
    if (guard->monitor)
        zmq_close(guard->monitor);
    if (guard->authenticator)
        zmq_close(guard->authenticator);
}

/* Runs until the context is shut down. */
static void *watch(void *argument)
{
    LinkGuard *guard = argument;
    zmq_pollitem_t items[] = {{.socket = guard->monitor, .events = ZMQ_POLLIN},
                              {.socket = guard->authenticator, .events = ZMQ_POLLIN}};
    while (zmq_poll(items, guard->authenticator ? 2 : 1, -1) >= 0 || errno == EINTR) {
        if (items[0].revents)
            note_event(guard);
        if (items[1].revents)
            authenticate(guard);
    }
    close_sockets(guard);
    return NULL;
}

static bool open_sockets(LinkGuard *guard, void *context, void *socket, bool authenticates)
{
    int events = HANDSHAKE_FAILURES | ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED;
    guard->monitor = zmq_socket(context, ZMQ_PAIR);
    if (!guard->monitor || zmq_socket_monitor(socket, MONITOR_ENDPOINT, events) != 0 ||
        zmq_connect(guard->monitor, MONITOR_ENDPOINT) != 0)
        return false;
    if (!authenticates)
        return true;
    guard->authenticator = zmq_socket(context, ZMQ_REP);
    return guard->authenticator && zmq_setsockopt(guard->authenticator, ZMQ_LINGER, &(int){0}, sizeof(int)) == 0 &&
           zmq_bind(guard->authenticator, ZAP_ENDPOINT) == 0;
}

/* The thread takes no signals: they are meant to interrupt the link's owner. */
static bool start_thread(LinkGuard *guard)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int status = pthread_create(&guard->thread, NULL, watch, guard);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = status;
    return status == 0;
}

static void release(LinkGuard *guard)
{
    free(guard->endpoint);
    free(guard);
}

LinkGuard *link_guard_start(void *context, void *socket, const Address *address, bool binds, Error *error)
{
    if (address->secret && !zmq_has("curve")) {
        error_write(error, ERROR_UNSUPPORTED, "This libzmq was built without CURVE, so it cannot use a secret.");
        return NULL;
    }
    LinkGuard *guard = NEW(LinkGuard);
    guard->endpoint = string_copy(address->endpoint);
    if ((!address->secret || encrypt_socket(guard, socket, address->secret, binds)) &&
        open_sockets(guard, context, socket, binds && address->secret) && start_thread(guard))
        return guard;

    error_write(error, ERROR_SYSTEM, "Cannot guard the socket for %s: %s.", address->endpoint, zmq_strerror(errno));
    close_sockets(guard);
    release(guard);
    return NULL;
}

void link_guard_close(LinkGuard *guard, void *context, void *socket)
{
    if (socket) {
        /* Reporting an event to a guard that has left would block ZeroMQ's own thread. */
        zmq_socket_monitor(socket, NULL, 0);
        zmq_close(socket);
    }
    if (!context)
        return;
    zmq_ctx_shutdown(context);
    if (guard) {
        pthread_join(guard->thread, NULL);
        release(guard);
    }
    while (zmq_ctx_term(context) != 0 && errno == EINTR)
        continue;
}

bool link_guard_saw_loss(const LinkGuard *guard)
{
    return atomic_load(&guard->saw_loss);
}
