#include "proto/link.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#include <zmq.h>

#include "common/clock.h"
#include "proto/link_guard.h"
#include "tests/unit/expect.h"

#define PATIENCE_NS (30 * NS_PER_SECOND)

typedef struct {
    char endpoint[64];
    Address address;
    Link *binder;
    Link *peers[2];
    Arena arena;
    Error error;
    int32_t sender;
    int log;
    int real_stderr;
} Fixture;

static int set_up(void **state)
{
    Fixture *f = *state = calloc(1, sizeof *f);
    snprintf(f->endpoint, sizeof f->endpoint, "ipc://@sluice-link-test-%d", getpid());
    f->address = (Address){f->endpoint, -1, NULL};
    return 0;
}

static int tear_down(void **state)
{
    Fixture *f = *state;
    link_close(f->peers[0]);
    link_close(f->peers[1]);
    link_close(f->binder);
    if (f->log) {
        dup2(f->real_stderr, STDERR_FILENO);
        close(f->real_stderr);
        close(f->log);
    }
    arena_release(&f->arena);
    free(f);
    return 0;
}

/* On a free loopback port. Returns false if the host lacks that family. */
static bool listen_on_loopback(Fixture *f, int family)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } name = {.v6 = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT}};
    if (family == AF_INET)
        name.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof name;
    int listener = f->address.listener = socket(family, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, &name.any, length) || listen(listener, 8) ||
        getsockname(listener, &name.any, &length))
        return false;
    snprintf(f->endpoint, sizeof f->endpoint, "tcp://%s:%d", family == AF_INET ? "127.0.0.1" : "[::1]",
             ntohs(name.v4.sin_port));
    return true;
}

static void bind_for_two(Fixture *f)
{
    f->binder = link_bind(&f->address, 2, &f->error);
    EXPECT(f->binder, "%s", f->error.message);
}

static Link *connect_and_send(Fixture *f, int32_t number, const char *text)
{
    Link *link = link_connect(&f->address, number, &f->error);
    EXPECT(link && link_send_bytes(link, LINK_BINDER, text, strlen(text), &f->error), "%s", f->error.message);
    return link;
}

static LinkStatus await_bytes(Fixture *f, Link *link, Text *bytes)
{
    LinkStatus status;
    while ((status = link_receive_bytes(link, &f->arena, bytes, &f->sender, &f->error)) == LINK_EMPTY)
        assert_true(link_wait(&link, 1, -1, PATIENCE_NS));
    return status;
}

static void expect_text(Fixture *f, Link *link, int32_t sender, const char *text)
{
    Text bytes;
    assert_int_equal(await_bytes(f, link, &bytes), LINK_RECEIVED);
    assert_int_equal(f->sender, sender);
    assert_true(text_is(bytes, text));
}

static void expect_refusal(Fixture *f, int32_t sender, const char *cause)
{
    Text bytes;
    assert_int_equal(await_bytes(f, f->binder, &bytes), LINK_FAILED);
    assert_int_equal(f->sender, sender);
    EXPECT(strstr(f->error.message, cause), "%s", f->error.message);
}

static void expect_round_trip(Fixture *f)
{
    f->peers[1] = connect_and_send(f, 1, "up");
    expect_text(f, f->binder, 1, "up");
    assert_true(link_send_bytes(f->binder, 1, "", 0, &f->error));
    expect_text(f, f->peers[1], LINK_BINDER, "");
}

static void a_broadcast_reaches_peers_that_connected_first(void **state)
{
    Fixture *f = *state;
    f->peers[0] = connect_and_send(f, 0, "early");
    bind_for_two(f);
    expect_text(f, f->binder, 0, "early");
    assert_false(link_send_bytes(f->binder, 1, "", 0, &f->error));
    assert_int_equal(f->error.kind, ERROR_UNAVAILABLE);
    expect_round_trip(f);

    Pb__Build build = link_build();
    assert_true(link_broadcast(f->binder, 0, 2, &build.base, &f->error));
    for (int i = 0; i < 2; i++) {
        ProtobufCMessage *message;
        assert_true(link_wait(&f->peers[i], 1, -1, PATIENCE_NS) && link_has_input(f->peers[i]));
        assert_int_equal(link_receive(f->peers[i], &pb__build__descriptor, &f->arena, &message, NULL, &f->error),
                         LINK_RECEIVED);
        assert_true(link_check_build((Pb__Build *)message, "the binder", &f->error));
    }
}

static void nothing_is_dropped_while_a_peer_does_not_read(void **state)
{
    Fixture *f = *state;
    bind_for_two(f);
    expect_round_trip(f);
    char text[256] = "";
    for (int i = 0; i < 20000; i++)
        assert_true(link_send_bytes(f->binder, 1, text, (size_t)snprintf(text, sizeof text, "%200d", i), &f->error));
    for (int i = 0; i < 20000; i++) {
        snprintf(text, sizeof text, "%200d", i);
        expect_text(f, f->peers[1], LINK_BINDER, text);
    }
}

static void a_malformed_message_is_refused_and_the_link_goes_on(void **state)
{
    Fixture *f = *state;
    bind_for_two(f);
    f->peers[0] = connect_and_send(f, 0, "\x12\x7f short");
    ProtobufCMessage *message;
    assert_true(link_wait(&f->binder, 1, -1, PATIENCE_NS));
    assert_int_equal(link_receive(f->binder, &pb__build__descriptor, &f->arena, &message, NULL, &f->error),
                     LINK_FAILED);
    assert_non_null(strstr(f->error.message, "not a valid Build"));
    expect_round_trip(f);
}

static void an_unknown_or_repeated_number_is_refused(void **state)
{
    Fixture *f = *state;
    bind_for_two(f);
    expect_round_trip(f);
    link_close(connect_and_send(f, 2, "x"));
    expect_refusal(f, LINK_STRANGER, "claims number 2");
    link_close(connect_and_send(f, 1, "x"));
    expect_refusal(f, LINK_STRANGER, "claim number 1");
    assert_true(link_send_bytes(f->binder, 1, "still", 5, &f->error));
    expect_text(f, f->peers[1], LINK_BINDER, "still");
}

static void another_program_is_refused(void **state)
{
    Fixture *f = *state;
    bind_for_two(f);
    void *context = zmq_ctx_new();
    void *socket = zmq_socket(context, ZMQ_DEALER);
    zmq_connect(socket, f->endpoint);
    zmq_send(socket, "two", 3, ZMQ_SNDMORE);
    zmq_send(socket, "parts", 5, 0);
    expect_refusal(f, LINK_STRANGER, "other than Sluice");
    zmq_close(socket);
    zmq_ctx_term(context);
    expect_round_trip(f);
}

static void await_loss(Link *link, int32_t peer)
{
    for (int64_t end_ns = clock_now_ns() + PATIENCE_NS; !link_is_lost(link, peer); usleep(1000)) {
        link_has_input(link);
        assert_true(clock_now_ns() < end_ns);
    }
}

static void both_sides_learn_that_the_other_has_gone(void **state)
{
    Fixture *f = *state;
    bind_for_two(f);
    expect_round_trip(f);
    assert_false(link_is_lost(f->binder, 0) || link_is_lost(f->binder, 1) || link_is_lost(f->peers[1], LINK_BINDER));
    link_close(connect_and_send(f, 0, "last words"));
    expect_text(f, f->binder, 0, "last words");
    await_loss(f->binder, 0);

    assert_true(link_send_bytes(f->binder, 1, "bye", 3, &f->error));
    link_close(f->binder);
    f->binder = NULL;
    await_loss(f->peers[1], LINK_BINDER);
    expect_text(f, f->peers[1], LINK_BINDER, "bye");
}

static void ipv6_works(void **state)
{
    Fixture *f = *state;
    if (!listen_on_loopback(f, AF_INET6))
        skip();
    bind_for_two(f);
    expect_round_trip(f);
}

static void a_taken_address_is_named(void **state)
{
    Fixture *f = *state;
    bind_for_two(f);
    assert_null(link_bind(&f->address, 2, &f->error));
    assert_non_null(strstr(f->error.message, f->endpoint));
}

static void bind_with_secret(Fixture *f)
{
    f->log = memfd_create("log", 0);
    f->real_stderr = dup(STDERR_FILENO);
    dup2(f->log, STDERR_FILENO);
    assert_true(listen_on_loopback(f, AF_INET));
    f->address.secret = "open sesame";
    bind_for_two(f);
}

/* The binder logs the outsider, has delivered nothing from it, and still serves a holder of the secret. */
static void expect_outsider_kept_out(Fixture *f)
{
    char log[512] = "";
    for (int64_t end_ns = clock_now_ns() + PATIENCE_NS; !strstr(log, "Refused a peer"); usleep(1000))
        assert_true(pread(f->log, log, sizeof log - 1, 0) >= 0 && clock_now_ns() < end_ns);
    f->address.secret = "open sesame";
    expect_round_trip(f);
    assert_false(link_has_input(f->binder));
}

static void a_wrong_secret_is_kept_out(void **state)
{
    Fixture *f = *state;
    bind_with_secret(f);
    f->address.secret = "open barley";
    f->peers[0] = connect_and_send(f, 0, "let me in");
    expect_outsider_kept_out(f);
}

static void a_missing_secret_is_kept_out(void **state)
{
    Fixture *f = *state;
    bind_with_secret(f);
    f->address.secret = NULL;
    f->peers[0] = connect_and_send(f, 0, "let me in");
    expect_outsider_kept_out(f);
}

/* CURVE alone would let in any client that knows the server's public key. */
static void the_servers_public_key_is_not_enough(void **state)
{
    Fixture *f = *state;
    bind_with_secret(f);
    LinkKeys server;
    LinkKeys stranger;
    assert_true(link_guard_derive_keys("open sesame", true, &server));
    assert_true(link_guard_derive_keys("open barley", false, &stranger));
    void *context = zmq_ctx_new();
    void *socket = zmq_socket(context, ZMQ_DEALER);
    zmq_setsockopt(socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    zmq_setsockopt(socket, ZMQ_CURVE_SERVERKEY, server.public_key, LINK_KEY_BYTES);
    zmq_setsockopt(socket, ZMQ_CURVE_PUBLICKEY, stranger.public_key, LINK_KEY_BYTES);
    zmq_setsockopt(socket, ZMQ_CURVE_SECRETKEY, stranger.secret_key, LINK_KEY_BYTES);
    zmq_connect(socket, f->endpoint);
    zmq_send(socket, "let me in", 9, ZMQ_DONTWAIT);
    expect_outsider_kept_out(f);
    zmq_close(socket);
    zmq_ctx_term(context);
}

static void a_different_build_is_named(void **state)
{
    Fixture *f = *state;
    Pb__Build build = link_build();
    build.version = "9.9.9";
    assert_false(link_check_build(&build, "rank 3", &f->error));
    assert_non_null(strstr(f->error.message, "rank 3 runs Sluice 9.9.9"));
    build = link_build();
    build.protocol++;
    assert_false(link_check_build(&build, "rank 3", &f->error));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(a_broadcast_reaches_peers_that_connected_first),
        TEST(nothing_is_dropped_while_a_peer_does_not_read),
        TEST(a_malformed_message_is_refused_and_the_link_goes_on),
        TEST(an_unknown_or_repeated_number_is_refused),
        TEST(another_program_is_refused),
        TEST(both_sides_learn_that_the_other_has_gone),
        TEST(ipv6_works),
        TEST(a_taken_address_is_named),
        TEST(a_wrong_secret_is_kept_out),
        TEST(a_missing_secret_is_kept_out),
        TEST(the_servers_public_key_is_not_enough),
        TEST(a_different_build_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
