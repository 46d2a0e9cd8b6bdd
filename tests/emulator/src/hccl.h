/* Communicators, whose ranks are threads of one process. libhccl.so is a link to libascendcl. */
#pragma once
#include "runtime.h"

#include "hccl_types.h"
#include "hccl_calls.h"

/* What one root info stands for. It is never freed, so that a stale root info is recognised. */
typedef struct Group {
    struct Group *next;
    HcclRootInfo root;
    uint32_t size, joined, arrived;
    bool has_failed;
    const Device *devices[MOST_CHIPS];  /* by rank */
    struct Reduce *waiting[MOST_CHIPS]; /* by rank */
    pthread_cond_t has_changed;
} Group;

typedef struct {
    Object object;
    Group *group;
    uint32_t rank;
    int64_t bytes; /* of the card's memory */
} Communicator;

/* An error that the helpers of libascendcl have already noted, as HCCL gives it. */
#define TRY_AS(result, step) \
    if (step) return result
#define REFUSE(...) return misuse(ACL_ERROR_INVALID_PARAM, __VA_ARGS__), HCCL_E_PARA

struct timespec deadline_from(const char *variable, int usual_seconds);
aclError communicator_check(const Communicator *communicator);
