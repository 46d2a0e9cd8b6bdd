/* What the parts of libascendcl share. One lock guards it all; only waiting and work drop it. */
#pragma once
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "acl_types.h"
#include "acl_calls.h"
#include "machine.h"

/* calls.c: entering a call, and failing it */

typedef enum { FRESH, RUNNING, FINALIZED, FORKED } Phase;
typedef enum { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT } Need;
enum { MESSAGE_SIZE = 512 };

extern Phase phase;
extern pthread_mutex_t big_lock;

aclError call_begin(const char *name, Need need);
void call_end(const aclError *refusal);
/* An error that a correct program can meet. */
aclError fail(aclError code, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* An error that only a wrong program meets. It goes into the report as well. */
aclError misuse(aclError code, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Hold the lock to the end of the function; or return `refused`, if the call is out of order. */
#define CALL_OR(need, refused)                                                         \
    aclError refusal __attribute__((cleanup(call_end))) = call_begin(__func__, need); \
    if (refusal) return refused
#define CALL(need) CALL_OR(need, refusal)
#define TRY(step)                  \
    do {                           \
        aclError failed = (step);  \
        if (failed) return failed; \
    } while (0)
#define NOT_NULL(pointer) \
    if (!(pointer)) return misuse(ACL_ERROR_INVALID_PARAM, "%s is NULL", #pointer)

/* objects.c: every handle that is out */

typedef enum {
    MODEL, DEVICE_MEMORY, COMMUNICATOR, EVENT, STREAM, CONTEXT, PINNED_MEMORY,
    DATASET, DATA_BUFFER, MODEL_DESC, TENSOR_DESC, LOAD_CONFIG, KINDS
} Kind;

typedef struct Object {
    struct Object *next;
    Kind kind;
    bool is_implicit; /* made by the library, so not the caller's to destroy */
    struct Device *device;
    struct Context *context;
} Object;

extern Object *objects[KINDS];
#define EACH(type, item, kind) \
    for (type *item = (type *)objects[kind]; item; item = (type *)((Object *)item)->next)

void *object_new(Kind kind, size_t size);
void object_delete(const void *object);
bool object_exists(Kind kind, const void *handle);
aclError object_check(Kind kind, const void *handle);
const char *objects_left(const struct Device *device, const struct Context *context);

/* process.c, contexts.c */

typedef struct Device {
    Chip *chip;
    Tenant *tenant; /* while it is open */
    int sets;
    struct Context *default_context;
    int hccl_lock;         /* a file, locked while the device has a communicator */
    aclError kernel_fault; /* stays until the device is closed */
} Device;

typedef struct Context {
    Object object;
    struct Stream *default_stream;
} Context;

extern Device devices[MOST_CHIPS]; /* by user id */
extern __thread Context *current;

aclError device_find(int32_t id, Device **device);
aclError device_fault(Device *device, Stage stage);

/* memory.c, arena.c */

enum { NOWHERE = -1 };

typedef struct {
    Object object;
    char *address; /* what the caller sees; for device memory, a page that cannot be touched */
    char *bytes;
    size_t size;
    int64_t place; /* of the bytes in the arena, or NOWHERE */
} Block;

Block *block_at(Kind kind, const void *address);
bool is_held_blank(const char *bytes, size_t size);
aclError device_allocate(size_t size, Block **block);
aclError device_block(const void *address, size_t size, const char *what, const Block **found);
aclError device_bytes(const void *address, size_t size, const char *what, char **bytes);

int arena_file(void);
char *arena_map(size_t size, int64_t *place);
void arena_release(int64_t place);

/* tasks.c, streams.c */

typedef struct {
    const char *start;
    size_t size;
    bool is_written;
} Span;

/* A copy or an execution. It is pending until the host has waited for it, even once it has run. */
typedef struct Task {
    struct Task *next;
    uint64_t number;
    struct Stream *stream; /* NULL for a blocking call */
    aclError (*run)(struct Task *);                /* on the card, without the lock */
    aclError (*settle)(struct Task *, bool is_ok); /* when the host has waited */
    bool has_run;
    aclError error;
    char message[MESSAGE_SIZE];
    const void *uses[3]; /* handles that must outlive it */
    Span *spans;
    size_t span_count;
} Task;

typedef struct Stream {
    Object object;
    pthread_t thread;
    pthread_cond_t has_work, has_progressed;
    uint64_t queued_through, run_through;
    uint64_t ordered_after; /* the latest task of another stream that an event has put first */
    bool is_closing;
} Stream;

extern Task *pending;

void *task_new(size_t size, size_t most_spans);
void task_touches(Task *task, const void *start, size_t size, bool is_written);
aclError task_fail(Task *task, aclError code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
aclError task_submit(Task *task, Stream *stream);
void task_discard(Task *task);
aclError tasks_settle(const Stream *stream, uint64_t through);
void tasks_drop(const Stream *stream);
const Task *task_using(const void *handle);
const Task *task_in_the_way(Span span, const Stream *stream);
aclError check_untouched(const void *start, size_t size, bool is_written);

aclError stream_find(aclrtStream handle, Stream **stream);
aclError stream_wait(Stream *stream, uint64_t through, int32_t milliseconds);
aclError stream_close(Stream *stream);

/* communicators.c */

void groups_wake(void);
