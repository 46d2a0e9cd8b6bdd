/* Models, and the datasets that carry their tensors. */
#pragma once
#include "runtime.h"

enum { MOST_AXES = 32, OPEN_AXIS = -1 };

typedef struct {
    int64_t rank, dims[MOST_AXES];
} Shape;

/* From here to GearKey, ascend/wire.py mirrors the structures. */

typedef struct {
    Shape shape;
    int64_t bytes;
} Extent;

typedef struct {
    char name[1024];
    int64_t type, format;
    Extent declared; /* -1 on an open axis; the bytes of the top gear, or 0 with no bound */
    Shape least, most; /* of an input's shape range; -1 for no bound */
} Port;

typedef enum { STATIC, BATCH_GEARS, DIMS_GEARS, IMAGE_GEARS, SHAPE_RANGE } Mechanism;

typedef struct {
    char soc[32];
    int64_t mechanism, has_open_outputs, work_bytes, weight_bytes;
    int64_t input_count, output_count; /* the gear input, which comes last, is counted */
    int64_t gear_count, top_gear;      /* a static model has one gear, a shape range none */
} Summary;

typedef struct {
    int64_t value_count, values[128]; /* what a Set call names it by */
} GearKey;

typedef struct {
    Summary summary;
    Port *ports; /* inputs, then outputs */
    GearKey *keys;
    Extent *extents; /* for each gear, one for each port */
} Layout;

typedef struct {
    Object object;
    uint32_t id;
    int engine; /* a socket */
    Layout layout;
    int64_t gear; /* the one last set, or -1 */
    int64_t bytes; /* of the card's memory */
} Model;

struct aclmdlConfigHandle {
    Object object;
    bool has_type, leaves_out_tensors;
    char *path;
};

struct aclmdlDesc {
    Object object;
    uint32_t model_id;
    Layout layout;
};

struct aclTensorDesc {
    Object object;
    aclDataType type;
    Shape shape;
};

struct aclDataBuffer {
    Object object;
    void *address;
    size_t size;
};

typedef struct {
    aclDataBuffer *buffer;
    aclTensorDesc *desc; /* the dataset's own copy */
} Entry;

struct aclmdlDataset {
    Object object;
    Entry *entries;
    size_t count;
};

/* One tensor of one execution. */
typedef struct {
    Extent extent;
    char *bytes; /* NULL for an output that the library is to allocate */
    int64_t place; /* of the bytes in the arena, or NOWHERE */
    size_t room;
    char *overflow; /* holds an output that is larger than its room */
} Operand;

/* layouts.c */
size_t port_count(const Layout *layout);
bool is_geared(const Layout *layout);
const Extent *gear_extents(const Layout *layout, int64_t gear);
void layout_allocate(Layout *layout);
Layout layout_copy(const Layout *layout);
void layout_free(Layout *layout);

/* models.c, descriptions.c, gears.c, datasets.c, tensors.c */
aclError model_find(uint32_t id, Model **model);
aclError desc_check(const aclmdlDesc *desc);
aclError gear_to_run(const Model *model, const aclmdlDataset *inputs, int64_t *gear);
aclError dataset_entry(const aclmdlDataset *dataset, size_t index, Entry **entry);
void entry_describe(Entry *entry, aclDataType type, Shape shape);
size_t type_size(aclDataType type);
int64_t shape_bytes(const Shape *shape, aclDataType type);
bool holds_value(const Operand *operand, aclDataType type, double value);

/* engine.c */
aclError engine_open(int file, bool is_for_running, int *engine, Layout *layout);
aclError engine_run(Task *task, const Model *model, Operand *operands, bool is_dry);

/* operands.c, card.c */
typedef struct {
    Task task;
    Model *model;
    aclmdlDataset *outputs;
    Operand operands[]; /* one for each port */
} Execution;

aclError bind_operands(Execution *execution, const aclmdlDataset *inputs, bool is_async);
aclError run_on_card(Task *task);
