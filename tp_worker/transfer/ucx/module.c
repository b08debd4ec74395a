/* tp_worker/transfer/carrier.h on UCX's tagged messages. UCX's own variables, such as UCX_TLS and UCX_NET_DEVICES,
 * choose the paths. */
#include <ucp/api/ucp.h>

#include "common/memory.h"
#include "tp_worker/transfer/carrier.h"

typedef struct {
    Carrier base;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
} UcxCarrier;

static ucp_worker_h worker_of(Carrier *carrier)
{
    return ((UcxCarrier *)carrier)->worker;
}

static bool check(ucs_status_t status, const char *action, Error *error)
{
    return status == UCS_OK ||
           error_set(error, ERROR_UNAVAILABLE, "UCX could not %s: %s.", action, ucs_status_string(status));
}

static void destroy(Carrier *carrier)
{
    UcxCarrier *ucx = (UcxCarrier *)carrier;
    if (ucx->address)
        ucp_worker_release_address(ucx->worker, ucx->address);
    if (ucx->worker)
        ucp_worker_destroy(ucx->worker);
    if (ucx->context)
        ucp_cleanup(ucx->context);
    free(ucx);
}

/* The route's hauls fail, and that is how the loss is heard of. */
static void ignore_loss(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)context, (void)endpoint, (void)status;
}

static Route *connect_to(Carrier *carrier, Text address, Error *error)
{
    ucp_ep_params_t parameters = {
        .field_mask =
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (const ucp_address_t *)address.bytes,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {.cb = ignore_loss},
    };
    ucp_ep_h endpoint;
    bool ok = check(ucp_ep_create(worker_of(carrier), &parameters, &endpoint), "reach a peer", error);
    return ok ? (Route *)endpoint : NULL;
}

static void disconnect(Carrier *carrier, Route *route)
{
    (void)carrier;
    ucp_request_param_t parameters = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t request = ucp_ep_close_nbx((ucp_ep_h)route, &parameters);
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
}

static void end_send(void *request, ucs_status_t status, void *context)
{
    Haul *haul = context;
    haul->status = status == UCS_OK ? HAUL_DONE : HAUL_FAILED;
    ucp_request_free(request);
}

static void end_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *context)
{
    const Haul *haul = context;
    end_send(request, status == UCS_OK && info->length != haul->length ? UCS_ERR_MESSAGE_TRUNCATED : status, context);
}

/* Every haul that starts then ends in its callback, which may come before the call that starts it returns. */
static ucp_request_param_t begin(Haul *haul)
{
    haul->status = HAUL_UNDER_WAY;
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .user_data = haul,
    };
}

static void note_start(Haul *haul, ucs_status_ptr_t request)
{
    haul->request = request;
    if (!UCS_PTR_IS_PTR(request))
        haul->status = UCS_PTR_IS_ERR(request) ? HAUL_FAILED : HAUL_DONE;
}

static void send_haul(Carrier *carrier, Route *route, Haul *haul)
{
    (void)carrier;
    ucp_request_param_t parameters = begin(haul);
    parameters.cb.send = end_send;
    note_start(haul, ucp_tag_send_nbx((ucp_ep_h)route, haul->bytes, haul->length, haul->tag, &parameters));
}

static void receive_haul(Carrier *carrier, Haul *haul)
{
    ucp_request_param_t parameters = begin(haul);
    parameters.cb.recv = end_receive;
    note_start(haul,
               ucp_tag_recv_nbx(worker_of(carrier), haul->bytes, haul->length, haul->tag, UINT64_MAX, &parameters));
}

static void cancel(Carrier *carrier, Haul *haul)
{
    if (haul->status == HAUL_UNDER_WAY)
        ucp_request_cancel(worker_of(carrier), haul->request);
}

static bool advance(Carrier *carrier)
{
    bool has_moved = false;
    while (ucp_worker_progress(worker_of(carrier)))
        has_moved = true;
    return !has_moved && ucp_worker_arm(worker_of(carrier)) == UCS_OK;
}

Carrier *ucx_carrier_create(Error *error)
{
    UcxCarrier *ucx = NEW(UcxCarrier);
    Carrier *carrier = &ucx->base;
    *carrier = (Carrier){.destroy = destroy,
                         .connect = connect_to,
                         .disconnect = disconnect,
                         .send = send_haul,
                         .receive = receive_haul,
                         .cancel = cancel,
                         .advance = advance};
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    ucp_worker_params_t threads = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    if (check(ucp_init(&features, NULL, &ucx->context), "start", error) &&
        check(ucp_worker_create(ucx->context, &threads, &ucx->worker), "open its devices", error) &&
        check(ucp_worker_get_efd(ucx->worker, &carrier->descriptor), "make a descriptor", error) &&
        check(ucp_worker_get_address(ucx->worker, &ucx->address, &carrier->address.length), "name itself", error)) {
        carrier->address.bytes = (const char *)ucx->address;
        return carrier;
    }
    destroy(carrier);
    return NULL;
}
