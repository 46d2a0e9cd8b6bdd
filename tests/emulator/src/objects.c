/* The handles that are out, so that a stale one is caught and a forgotten one is reported. */
#include "runtime.h"

Object *objects[KINDS];

static const char *const NAMES[KINDS] = {
    [MODEL] = "model",           [DEVICE_MEMORY] = "device allocation",
    [EVENT] = "event",           [STREAM] = "stream",
    [CONTEXT] = "context",       [PINNED_MEMORY] = "pinned allocation",
    [DATASET] = "dataset",       [DATA_BUFFER] = "data buffer",
    [MODEL_DESC] = "model desc", [TENSOR_DESC] = "tensor desc",
    [COMMUNICATOR] = "communicator", [LOAD_CONFIG] = "load config",
};

/* Freed late, so that a stale handle does not become a new object's. */
enum { QUARANTINE = 4096 };
static Object *deleted[QUARANTINE];
static size_t deletions;

void *object_new(Kind kind, size_t size) {
    Object *object = calloc(1, size);
    *object = (Object){.next = objects[kind], .kind = kind};
    if (kind <= STREAM) object->device = current->object.device;
    if (kind <= STREAM && kind != DEVICE_MEMORY) object->context = current;
    return objects[kind] = object;
}

void object_delete(const void *handle) {
    Object **link = &objects[((const Object *)handle)->kind];
    while (*link != handle) link = &(*link)->next;
    Object **place = &deleted[deletions++ % QUARANTINE];
    free(*place);
    *place = *link;
    *link = (*link)->next;
}

bool object_exists(Kind kind, const void *handle) {
    EACH(Object, object, kind)
        if (object == handle) return true;
    return false;
}

aclError object_check(Kind kind, const void *handle) {
    if (object_exists(kind, handle)) return ACL_SUCCESS;
    return misuse(handle && kind <= CONTEXT ? ACL_ERROR_RT_INVALID_HANDLE : ACL_ERROR_INVALID_PARAM,
                  "%p is no live %s", handle, NAMES[kind]);
}

/* In words, what the caller has yet to destroy: on a device, in a context, or anywhere. */
const char *objects_left(const Device *device, const Context *context) {
    static char text[MESSAGE_SIZE - 128];
    int used = 0;
    for (Kind kind = 0; kind < KINDS; kind++) {
        int count = 0;
        EACH(Object, object, kind)
            count += !object->is_implicit && (!device || object->device == device) &&
                     (!context || object->context == context);
        if (count)
            used += snprintf(text + used, sizeof text - used, "%s%d %s%s", used ? ", " : "", count,
                             NAMES[kind], count > 1 ? "s" : "");
    }
    return used ? text : NULL;
}
