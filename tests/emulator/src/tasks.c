/* The list of pending work, and the races that it reveals. */
#include <stdarg.h>

#include "runtime.h"

Task *pending;
static uint64_t tasks_made;

void *task_new(size_t size, size_t most_spans) {
    Task *task = calloc(1, size);
    task->spans = calloc(most_spans + 1, sizeof(Span));
    return task;
}

void task_discard(Task *task) {
    free(task->spans);
    free(task);
}

void task_touches(Task *task, const void *start, size_t size, bool is_written) {
    task->spans[task->span_count++] = (Span){start, size, is_written};
}

/* For a task that is running: its error reaches the host when the host waits for it. */
aclError task_fail(Task *task, aclError code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(task->message, sizeof task->message, format, arguments);
    va_end(arguments);
    return code;
}

const Task *task_using(const void *handle) {
    for (const Task *task = pending; task; task = task->next)
        for (size_t i = 0; i < sizeof task->uses / sizeof *task->uses; i++)
            if (task->uses[i] == handle) return task;
    return NULL;
}

static bool clash(Span a, Span b) {
    return (a.is_written || b.is_written) && a.size && b.size && a.start < b.start + b.size &&
           b.start < a.start + a.size;
}

/* A pending task that would race with this use of memory by `stream`, or by the host if NULL. */
const Task *task_in_the_way(Span span, const Stream *stream) {
    for (const Task *task = pending; task; task = task->next) {
        if (stream && (task->stream == stream || task->number <= stream->ordered_after)) continue;
        for (size_t i = 0; i < task->span_count; i++)
            if (clash(span, task->spans[i])) return task;
    }
    return NULL;
}

static aclError check_no_race(Span span, const Stream *stream) {
    if (!task_in_the_way(span, stream)) return ACL_SUCCESS;
    return misuse(ACL_ERROR_RT_PARAM_INVALID, "%p is in use by work that was not synchronised",
                  (const void *)span.start);
}

aclError check_untouched(const void *start, size_t size, bool is_written) {
    return check_no_race((Span){start, size, is_written}, NULL);
}

static aclError settle(Task *task, bool is_ok) {
    Task **link = &pending;
    while (*link != task) link = &(*link)->next;
    *link = task->next;
    aclError error = task->error ? fail(task->error, "%s", task->message) : ACL_SUCCESS;
    aclError late_error = task->settle ? task->settle(task, is_ok && !error) : ACL_SUCCESS;
    task_discard(task);
    return error ? error : late_error;
}

/* Queue the task; or with no stream, run it now. Either way it is no longer the caller's. */
aclError task_submit(Task *task, Stream *stream) {
    aclError race = ACL_SUCCESS;
    for (size_t i = 0; i < task->span_count && !race; i++)
        race = check_no_race(task->spans[i], stream);
    Task **link = &pending;
    while (*link) link = &(*link)->next;
    *link = task;
    task->number = ++tasks_made;
    if (race) {
        settle(task, false);
        return race;
    }
    if ((task->stream = stream)) {
        stream->queued_through = task->number;
        pthread_cond_signal(&stream->has_work);
        return ACL_SUCCESS;
    }
    pthread_mutex_unlock(&big_lock);
    task->error = task->run(task);
    pthread_mutex_lock(&big_lock);
    return settle(task, true);
}

/* Forget the tasks of a stream that has stopped, whether or not they have run. */
void tasks_drop(const Stream *stream) {
    for (Task *task = pending; task;) {
        if (task->stream != stream) {
            task = task->next;
            continue;
        }
        task->error = ACL_SUCCESS;
        settle(task, false);
        task = pending;
    }
}

/* Let the host see what a stream has done. Gives the first error, after which nothing shows. */
aclError tasks_settle(const Stream *stream, uint64_t through) {
    aclError first_error = ACL_SUCCESS;
    for (Task *task = pending; task && task->number <= through;) {
        if (task->stream != stream) {
            task = task->next;
            continue;
        }
        aclError error = settle(task, !first_error);
        if (!first_error) first_error = error;
        task = pending; /* settling a wait settles other tasks too */
    }
    return first_error;
}
