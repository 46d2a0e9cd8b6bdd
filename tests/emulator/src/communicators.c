/* Making and destroying HCCL's communicators. The rules are from github.com/hicann/hccl, and each
 * names its file under docs/zh/user_guide. */
#include <errno.h>
#include <unistd.h>

#include "hccl.h"

enum { CONNECT_SECONDS = 120, BUFFER_MB = 200 };

#define DECLINE(result, ...) return fail(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, __VA_ARGS__), result

static Group *groups;
static unsigned groups_made;

static int64_t setting(const char *variable, int usual) {
    const char *text = getenv(variable);
    return text && atoi(text) > 0 ? atoi(text) : usual;
}

void groups_wake(void) {
    for (Group *group = groups; group; group = group->next)
        pthread_cond_broadcast(&group->has_changed);
}

struct timespec deadline_from(const char *variable, int usual_seconds) {
    int64_t end = now_ns() + setting(variable, usual_seconds) * SECOND_NS;
    return (struct timespec){end / SECOND_NS, end % SECOND_NS};
}

aclError communicator_check(const Communicator *communicator) {
    TRY(object_check(COMMUNICATOR, communicator));
    if (communicator->object.device == current->object.device) return ACL_SUCCESS;
    return misuse(ACL_ERROR_INVALID_PARAM, "the communicator belongs to another device");
}

static bool is_duo(const Chip *chip) { return strstr(chip->soc, "310P") && chip->chips_a_card == 2; }

/* Of the 310 family, only the Atlas 300I Duo (hccl_intro.md). No virtual NPU (constraints.md). */
static HcclResult check_chip(const Chip *chip) {
    if (strstr(chip->name, "vir") || (strstr(chip->soc, "310") && !is_duo(chip)))
        DECLINE(HCCL_E_NOT_SUPPORT, "this %s has no collective communication", chip->name);
    return HCCL_SUCCESS;
}

/* The first 910 joins 1, 2, 4 or 8 cards, and 0 to 3 and 4 to 7 are wired apart (constraints.md). */
static HcclResult check_wiring(const Group *group) {
    const Chip *first = group->devices[0]->chip;
    if (strstr(first->soc, "310") || is_second_910(first) || group->size == 8) return HCCL_SUCCESS;
    bool is_wired = group->size != 3;
    for (uint32_t rank = 1; rank < group->size; rank++)
        is_wired &= group->devices[rank]->chip->physical / 4 == first->physical / 4;
    if (!is_wired) DECLINE(HCCL_E_NOT_SUPPORT, "these %u cards cannot be joined", group->size);
    return HCCL_SUCCESS;
}

static bool device_has(const Device *device, Kind kind) {
    EACH(Object, object, kind)
        if (object->device == device) return true;
    return false;
}

static void give_back(Device *device, int64_t bytes) {
    tenant_give_back(device->tenant, bytes);
    if (!device_has(device, COMMUNICATOR)) machine_unlock(device->hccl_lock);
}

static HcclResult take_resources(Device *device, int64_t bytes) {
    /* On a Duo, a later start may lack P2P memory (constraints.md). Here it always does. */
    if (is_duo(device->chip) && (device_has(device, DEVICE_MEMORY) || device_has(device, MODEL)))
        DECLINE(HCCL_E_MEMORY, "no P2P memory is left, since device memory was taken first");
    /* One process a card: on the Duo and the first 910 always, and on later chips with a driver
     * before 25.0.RC1, as ours is (constraints.md; fault_diagnosis/param_link_stage.md). */
    char name[32];
    snprintf(name, sizeof name, "davinci%d.hccl", (int)device->chip->physical);
    if (!device_has(device, COMMUNICATOR) && (device->hccl_lock = machine_try_lock(name)) < 0)
        DECLINE(HCCL_E_UNAVAIL, "port 16666 of the card is used by another process");
    if (tenant_take(device->tenant, device->chip, bytes)) return HCCL_SUCCESS;
    give_back(device, 0);
    DECLINE(HCCL_E_MEMORY, "Failed to allocate memory: %lld bytes", (long long)bytes);
}

/* Where the root would listen, in the order of hccl_env/HCCL_IF_IP.md. No socket is opened. */
static void note_interface(void) {
    const char *address = getenv("HCCL_IF_IP"), *name = getenv("HCCL_SOCKET_IFNAME");
    machine_log("interfaces", address ? address : name ? name : "eth0");
}

HcclResult HcclGetRootInfo(HcclRootInfo *root) {
    CALL_OR(NEEDS_CONTEXT, HCCL_E_RUNTIME);
    if (!root) REFUSE("the root info is NULL");
    TRY(check_chip(current->object.device->chip));
    note_interface();
    Group *group = calloc(1, sizeof(Group));
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&group->has_changed, &monotonic);
    snprintf(group->root.internal, sizeof group->root.internal, "%d/%u", getpid(), ++groups_made);
    group->next = groups;
    groups = group;
    *root = group->root;
    return HCCL_SUCCESS;
}

static HcclResult take_place(Group *group, uint32_t size, uint32_t rank) {
    if (size > MOST_CHIPS || rank >= size) REFUSE("there is no rank %u of %u", rank, size);
    if (group->size && group->size != size)
        REFUSE("the ranks differ on their number: %u and %u", group->size, size);
    if (group->devices[rank]) REFUSE("rank %u has already joined", rank);
    for (uint32_t other = 0; other < size; other++)
        if (group->devices[other] == current->object.device)
            REFUSE("ranks %u and %u are on one device", other, rank);
    group->size = size;
    group->devices[rank] = current->object.device;
    group->joined++;
    pthread_cond_broadcast(&group->has_changed);
    return HCCL_SUCCESS;
}

static HcclResult meet(Group *group, uint32_t size, uint32_t rank) {
    TRY(take_place(group, size, rank));
    struct timespec deadline = deadline_from("HCCL_CONNECT_TIMEOUT", CONNECT_SECONDS);
    while (group->joined < size && !group->has_failed)
        if (pthread_cond_timedwait(&group->has_changed, &big_lock, &deadline) == ETIMEDOUT)
            group->has_failed |= group->joined < size;
    if (!group->has_failed) return check_wiring(group);
    fail(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, "not all of the %u ranks joined in time", size);
    return HCCL_E_TIMEOUT;
}

static void communicator_delete(Communicator *communicator) {
    Device *device = communicator->object.device;
    int64_t bytes = communicator->bytes;
    object_delete(communicator);
    give_back(device, bytes);
}

HcclResult HcclCommInitRootInfo(uint32_t size, const HcclRootInfo *root, uint32_t rank,
                                HcclComm *handle) {
    CALL_OR(NEEDS_CONTEXT, HCCL_E_RUNTIME);
    if (!root || !handle) REFUSE("the root info or the handle is NULL");
    Group *group = groups;
    while (group && memcmp(&group->root, root, sizeof *root)) group = group->next;
    if (!group) REFUSE("the root info is not from HcclGetRootInfo");
    Device *device = current->object.device;
    /* One buffer to send and one to receive (hccl_env/HCCL_BUFFSIZE.md). */
    int64_t bytes = 2 * setting("HCCL_BUFFSIZE", BUFFER_MB) * MB;
    TRY_AS(HCCL_E_RUNTIME, device_fault(device, AT_JOIN));
    TRY(check_chip(device->chip));
    TRY(take_resources(device, bytes));
    Communicator *communicator = object_new(COMMUNICATOR, sizeof(Communicator));
    *communicator = (Communicator){communicator->object, group, rank, bytes};
    HcclResult result = meet(group, size, rank);
    if (result) communicator_delete(communicator);
    else *handle = communicator;
    return result;
}

HcclResult HcclCommDestroy(HcclComm handle) {
    CALL_OR(NEEDS_CONTEXT, HCCL_E_RUNTIME);
    TRY_AS(HCCL_E_PARA, communicator_check(handle));
    if (task_using(handle)) REFUSE("an all-reduce is pending");
    communicator_delete(handle);
    return HCCL_SUCCESS;
}
