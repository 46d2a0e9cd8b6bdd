/* Loading and unloading. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

static uint32_t models_loaded;
/* A config sets it for its thread's later loads too (github.com/hicann/ge,
 * api/acl/acl_model/model/model.cpp, UpdateGraphOptions). */
static __thread bool is_workspace_small;

/* Working memory includes room for every input and output, unless the load leaves that out
 * (github.com/hicann/ge, runtime/v1/graph/load/model_manager/davinci_model.cc).
 * A model with dynamic shapes has none (model_manager.cc beside it, GetModelMemAndWeightSize). */
static int64_t work_bytes(const Layout *layout, bool leaves_out_tensors) {
    if (layout->summary.has_open_outputs) return 0;
    int64_t bytes = layout->summary.work_bytes;
    for (size_t i = 0; leaves_out_tensors && i < port_count(layout); i++)
        bytes -= layout->ports[i].declared.bytes;
    return bytes > 0 ? bytes : 0;
}

static aclError admit(Device *device, const Layout *layout, int64_t bytes) {
    if (strcmp(layout->summary.soc, device->chip->soc))
        return fail(ACL_ERROR_GE_FAILURE, "the model was compiled for %s, and this chip is %s",
                    layout->summary.soc, device->chip->soc);
    TRY(device_fault(device, AT_LOAD));
    if (!tenant_take(device->tenant, device->chip, bytes))
        return fail(ACL_ERROR_GE_MEMORY_ALLOCATION, "Failed to allocate memory for the model");
    return ACL_SUCCESS;
}

static aclError load(int file, uint32_t *id) {
    Layout layout = {0};
    int engine;
    aclError error = engine_open(file, true, &engine, &layout);
    close(file);
    TRY(error);
    int64_t bytes = layout.summary.weight_bytes + work_bytes(&layout, is_workspace_small);
    if ((error = admit(current->object.device, &layout, bytes))) {
        close(engine);
        layout_free(&layout);
        return error;
    }
    Model *model = object_new(MODEL, sizeof(Model));
    *model = (Model){model->object, *id = ++models_loaded, engine, layout, .gear = -1, bytes};
    __atomic_add_fetch(&model->object.device->chip->loads, 1, __ATOMIC_SEQ_CST);
    return ACL_SUCCESS;
}

static aclError open_om(const char *path, int *file) {
    NOT_NULL(path);
    if ((*file = open(path, O_RDONLY | O_CLOEXEC)) >= 0) return ACL_SUCCESS;
    return fail(ACL_ERROR_GE_EXEC_MODEL_PATH_INVALID, "cannot open %s", path);
}

aclError model_find(uint32_t id, Model **found) {
    EACH(Model, model, MODEL) {
        if (model->id != id) continue;
        if (model->object.context != current)
            return misuse(ACL_ERROR_RT_MODEL_CONTEXT, "the model was loaded in another context");
        *found = model;
        return ACL_SUCCESS;
    }
    return misuse(ACL_ERROR_GE_EXEC_MODEL_ID_INVALID, "no model has the id %u", id);
}

aclError aclmdlLoadFromFile(const char *path, uint32_t *id) {
    CALL(NEEDS_CONTEXT);
    NOT_NULL(id);
    int file = -1;
    TRY(open_om(path, &file));
    return load(file, id);
}

aclError aclmdlLoadWithConfig(const aclmdlConfigHandle *config, uint32_t *id) {
    CALL(NEEDS_CONTEXT);
    NOT_NULL(id);
    TRY(object_check(LOAD_CONFIG, config));
    if (!config->has_type) return misuse(ACL_ERROR_INVALID_PARAM, "the load type is not set");
    int file = -1;
    TRY(open_om(config->path, &file));
    is_workspace_small = config->leaves_out_tensors;
    return load(file, id);
}

aclError aclmdlLoadFromMem(const void *bytes, size_t size, uint32_t *id) {
    CALL(NEEDS_CONTEXT);
    NOT_NULL(bytes && id);
    if (block_at(DEVICE_MEMORY, bytes))
        return misuse(ACL_ERROR_INVALID_PARAM, "the model is not in host memory");
    int file = memfd_create("om", MFD_CLOEXEC);
    /* What cannot be written leaves a cut-off file, which the engine refuses. */
    for (ssize_t written = 0; size && (written = write(file, bytes, size)) > 0; size -= written)
        bytes = (const char *)bytes + written;
    return load(file, id);
}

aclError aclmdlQuerySize(const char *path, size_t *work, size_t *weights) {
    CALL(NEEDS_INIT);
    NOT_NULL(work && weights);
    Layout layout = {0};
    int file = -1, engine;
    TRY(open_om(path, &file));
    aclError error = engine_open(file, false, &engine, &layout);
    close(file);
    TRY(error);
    *work = work_bytes(&layout, false);
    *weights = layout.summary.weight_bytes;
    close(engine);
    layout_free(&layout);
    return ACL_SUCCESS;
}

aclError aclmdlUnload(uint32_t id) {
    CALL(NEEDS_CONTEXT);
    Model *model = NULL;
    TRY(model_find(id, &model));
    if (task_using(model)) return misuse(ACL_ERROR_INVALID_PARAM, "an execution is pending");
    tenant_give_back(model->object.device->tenant, model->bytes);
    close(model->engine);
    layout_free(&model->layout);
    object_delete(model);
    return ACL_SUCCESS;
}
