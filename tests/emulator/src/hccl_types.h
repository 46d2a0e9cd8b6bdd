/* HCCL's types and numbers, as far as they are emulated. */
#pragma once
#include "acl_types.h"

typedef void *HcclComm;

typedef enum {
    HCCL_SUCCESS = 0,
    HCCL_E_PARA = 1,
    HCCL_E_MEMORY = 3,
    HCCL_E_NOT_SUPPORT = 5,
    HCCL_E_UNAVAIL = 7,
    HCCL_E_TIMEOUT = 9,
    HCCL_E_RUNTIME = 15,
} HcclResult;

typedef enum { HCCL_REDUCE_SUM = 0 } HcclReduceOp;
typedef enum { HCCL_DATA_TYPE_FP32 = 4 } HcclDataType;

typedef struct {
    char internal[4108];
} HcclRootInfo;
