/* The all-reduce. Each rank's stream stops at it, and the last to come adds up for all. */
#include <errno.h>

#include "hccl.h"

enum { EXEC_SECONDS = 1836, CHUNK = 1024 };

typedef struct Reduce {
    Task task;
    const Communicator *communicator;
    char *source, *target;
    uint64_t count;
    bool is_done;
    aclError error;
} Reduce;

/* By chunks, since a target may be its source. Every rank gets the same bits. */
static void add_up(Reduce *const *ranks, uint32_t size) {
    for (uint64_t at = 0; at < ranks[0]->count; at += CHUNK) {
        float sums[CHUNK];
        size_t count = ranks[0]->count - at < CHUNK ? ranks[0]->count - at : CHUNK;
        memcpy(sums, (float *)ranks[0]->source + at, count * sizeof(float));
        for (uint32_t rank = 1; rank < size; rank++)
            for (size_t i = 0; i < count; i++) sums[i] += ((float *)ranks[rank]->source)[at + i];
        for (uint32_t rank = 0; rank < size; rank++)
            memcpy((float *)ranks[rank]->target + at, sums, count * sizeof(float));
    }
}

static void complete(Group *group) {
    char text[MESSAGE_SIZE] = "";
    for (uint32_t rank = 1; rank < group->size; rank++)
        if (group->waiting[rank]->count != group->waiting[0]->count)
            snprintf(text, sizeof text,
                     "HcclAllReduce: the counts differ: %llu on rank 0, %llu on rank %u",
                     (unsigned long long)group->waiting[0]->count,
                     (unsigned long long)group->waiting[rank]->count, rank);
    if (*text) machine_report("misuse", text);
    else add_up(group->waiting, group->size);
    for (uint32_t rank = 0; rank < group->size; rank++) {
        Reduce *reduce = group->waiting[rank];
        reduce->is_done = true;
        if (*text) reduce->error = task_fail(&reduce->task, ACL_ERROR_RT_PARAM_INVALID, "%s", text);
        else __atomic_add_fetch(&group->devices[rank]->chip->all_reduces, 1, __ATOMIC_SEQ_CST);
    }
    group->arrived = 0;
    pthread_cond_broadcast(&group->has_changed);
}

static aclError meet(Reduce *reduce, Group *group) {
    struct timespec deadline = deadline_from("HCCL_EXEC_TIMEOUT", EXEC_SECONDS);
    group->waiting[reduce->communicator->rank] = reduce;
    if (!group->has_failed && ++group->arrived == group->size) complete(group);
    while (!reduce->is_done && !group->has_failed && !reduce->task.stream->is_closing)
        if (pthread_cond_timedwait(&group->has_changed, &big_lock, &deadline) == ETIMEDOUT)
            group->has_failed |= !reduce->is_done;
    if (reduce->is_done) return reduce->error;
    if (!group->has_failed) group->arrived--; /* Its stream is gone. The others are not told. */
    /* The card's own timeout, not the host's (github.com/hicann/runtime, rt_error_codes.h). */
    return task_fail(&reduce->task, ACL_ERROR_RT_TASK_TIMEOUT,
                     "a rank did not come to the all-reduce");
}

static aclError run_reduce(Task *task) {
    Reduce *reduce = (Reduce *)task;
    aclError fault = reduce->communicator->object.device->kernel_fault;
    /* The other ranks are not told. */
    if (fault) return task_fail(task, fault, "the device has not been reset since a fault");
    pthread_mutex_lock(&big_lock);
    aclError error = meet(reduce, reduce->communicator->group);
    pthread_mutex_unlock(&big_lock);
    return error;
}

static HcclResult check_buffers(const char *source, const char *target, size_t size) {
    if (((uintptr_t)source | (uintptr_t)target) % sizeof(float))
        REFUSE("an address is not aligned to 4 bytes");
    if (source != target && source < target + size && target < source + size)
        REFUSE("the source and the target overlap in part");
    return HCCL_SUCCESS;
}

HcclResult HcclAllReduce(void *source, void *target, uint64_t count, HcclDataType type,
                         HcclReduceOp operation, HcclComm handle, aclrtStream stream_handle) {
    CALL_OR(NEEDS_CONTEXT, HCCL_E_RUNTIME);
    TRY_AS(HCCL_E_PARA, communicator_check(handle));
    if (type != HCCL_DATA_TYPE_FP32 || operation != HCCL_REDUCE_SUM)
        REFUSE("only the sum of float32 is emulated");
    if (!count || count > SIZE_MAX / sizeof(float)) REFUSE("the count is 0, or out of range");
    if (!stream_handle) REFUSE("the stream is NULL");
    Stream *stream = NULL;
    char *source_bytes = NULL, *target_bytes = NULL;
    size_t size = count * sizeof(float);
    TRY_AS(HCCL_E_PARA, stream_find(stream_handle, &stream));
    TRY_AS(HCCL_E_PARA, device_bytes(source, size, "the source", &source_bytes));
    TRY_AS(HCCL_E_PARA, device_bytes(target, size, "the target", &target_bytes));
    TRY_AS(HCCL_E_PARA, check_buffers(source, target, size));
    const Task *earlier = task_using(handle);
    if (earlier && earlier->stream != stream) REFUSE("the communicator is busy on another stream");
    TRY_AS(HCCL_E_RUNTIME, device_fault(current->object.device, AT_REDUCE));
    Reduce *reduce = task_new(sizeof(Reduce), 2);
    *reduce = (Reduce){reduce->task, handle, source_bytes, target_bytes, .count = count};
    reduce->task.run = run_reduce;
    reduce->task.uses[0] = handle;
    task_touches(&reduce->task, source, size, false);
    task_touches(&reduce->task, target, size, true);
    return task_submit(&reduce->task, stream) ? HCCL_E_PARA : HCCL_SUCCESS;
}
