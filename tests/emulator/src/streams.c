/* Streams. Each has a thread, so the card works while the host goes on. */
#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>

#include "runtime.h"

static Task *next_task(const Stream *stream) {
    Task *task = pending;
    while (task && (task->stream != stream || task->has_run)) task = task->next;
    return task;
}

static void *serve(void *argument) {
    Stream *stream = argument;
    prctl(PR_SET_TIMERSLACK, 1);
    pthread_mutex_lock(&big_lock);
    while (!stream->is_closing) {
        Task *task = next_task(stream);
        if (!task) {
            pthread_cond_wait(&stream->has_work, &big_lock);
            continue;
        }
        pthread_mutex_unlock(&big_lock);
        task->error = task->run(task);
        pthread_mutex_lock(&big_lock);
        task->has_run = true;
        stream->run_through = task->number;
        pthread_cond_broadcast(&stream->has_progressed);
    }
    pthread_mutex_unlock(&big_lock);
    return NULL;
}

static aclError stream_open(Stream **opened) {
    const Device *device = current->object.device;
    int room = strstr(device->chip->soc, "310B") ? 512 : device->chip->has_hbm ? 2048 : 1024;
    EACH(Object, other, STREAM) room -= other->device == device;
    if (room <= 0) return fail(ACL_ERROR_RT_NO_STREAM_RESOURCE, "no stream is left");
    Stream *stream = *opened = object_new(STREAM, sizeof(Stream));
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&stream->has_work, NULL);
    pthread_cond_init(&stream->has_progressed, &monotonic);
    /* The program's signals are not for this thread. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&stream->thread, NULL, serve, stream);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return ACL_SUCCESS;
}

static void stream_end(Stream *stream) {
    stream->is_closing = true;
    pthread_cond_signal(&stream->has_work);
    groups_wake();
    pthread_mutex_unlock(&big_lock);
    pthread_join(stream->thread, NULL);
    pthread_mutex_lock(&big_lock);
    tasks_drop(stream);
    object_delete(stream);
}

aclError stream_close(Stream *stream) {
    for (const Task *task = pending; task; task = task->next)
        if (task->stream == stream)
            return misuse(ACL_ERROR_RT_PARAM_INVALID, "the stream was not synchronised");
    stream_end(stream);
    return ACL_SUCCESS;
}

/* NULL is the context's default stream. */
aclError stream_find(aclrtStream handle, Stream **stream) {
    if (!handle && !current->default_stream) {
        TRY(stream_open(&current->default_stream));
        current->default_stream->object.is_implicit = true;
    }
    *stream = handle ? handle : current->default_stream;
    TRY(object_check(STREAM, *stream));
    if ((*stream)->object.context != current)
        return misuse(ACL_ERROR_RT_STREAM_CONTEXT, "the stream belongs to another context");
    return ACL_SUCCESS;
}

aclError stream_wait(Stream *stream, uint64_t through, int32_t milliseconds) {
    int64_t end = now_ns() + milliseconds * 1000000LL;
    struct timespec deadline = {end / SECOND_NS, end % SECOND_NS};
    while (stream->run_through < through) {
        if (milliseconds < 0)
            pthread_cond_wait(&stream->has_progressed, &big_lock);
        else if (pthread_cond_timedwait(&stream->has_progressed, &big_lock, &deadline) == ETIMEDOUT)
            return fail(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, "stream synchronize timeout");
    }
    return tasks_settle(stream, through);
}

aclError aclrtCreateStream(aclrtStream *handle) {
    CALL(NEEDS_CONTEXT);
    NOT_NULL(handle);
    return stream_open((Stream **)handle);
}

aclError aclrtDestroyStream(aclrtStream handle) {
    CALL(NEEDS_CONTEXT);
    NOT_NULL(handle);
    Stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    return stream_close(stream);
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
    CALL(NEEDS_CONTEXT);
    Stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    return stream_wait(stream, stream->queued_through, -1);
}

#ifndef OLD_TOOLKIT
/* Every chip has these two, whereas aclrtStreamAbort is not for the 310P or the first 910
 * (github.com/hicann/runtime, docs/zh/api_ref/06_stream_management.md). */
aclError aclrtDestroyStreamForce(aclrtStream handle) {
    CALL(NEEDS_CONTEXT);
    NOT_NULL(handle);
    Stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    stream_end(stream);
    return ACL_SUCCESS;
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream handle, int32_t milliseconds) {
    CALL(NEEDS_CONTEXT);
    if (milliseconds < -1) return misuse(ACL_ERROR_RT_PARAM_INVALID, "the timeout is below -1");
    Stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    return stream_wait(stream, stream->queued_through, milliseconds);
}
#endif
