/* The options of a load. The checks are those of github.com/hicann/ge,
 * api/acl/acl_model/model/model_config_om2.cpp. */
#include "model.h"

aclmdlConfigHandle *aclmdlCreateConfigHandle(void) {
    CALL_OR(NEEDS_NOTHING, NULL);
    return object_new(LOAD_CONFIG, sizeof(aclmdlConfigHandle));
}

aclError aclmdlDestroyConfigHandle(aclmdlConfigHandle *config) {
    CALL(NEEDS_NOTHING);
    TRY(object_check(LOAD_CONFIG, config));
    free(config->path);
    object_delete(config);
    return ACL_SUCCESS;
}

aclError aclmdlSetConfigOpt(aclmdlConfigHandle *config, aclmdlConfigAttr option, const void *value,
                            size_t size) {
    CALL(NEEDS_NOTHING);
    TRY(object_check(LOAD_CONFIG, config));
    NOT_NULL(value);
#ifdef OLD_TOOLKIT
    /* An old acl_mdl.h has these calls, but its list of options ends before this one. */
    if (option == ACL_MDL_WORKSPACE_MEM_OPTIMIZE)
        return fail(ACL_ERROR_INVALID_PARAM, "attr[%d] is invalid", option);
#endif
    if (size != sizeof(size_t)) return misuse(ACL_ERROR_INVALID_PARAM, "the size is %zu", size);
    size_t number = *(const size_t *)value;
    if (option == ACL_MDL_LOAD_TYPE_SIZET && number == ACL_MDL_LOAD_FROM_FILE) {
        config->has_type = true;
    } else if (option == ACL_MDL_PATH_PTR && number) {
        free(config->path);
        config->path = strdup(*(char *const *)value);
    } else if (option == ACL_MDL_WORKSPACE_MEM_OPTIMIZE && number <= 1) {
        config->leaves_out_tensors = number == ACL_WORKSPACE_MEM_OPTIMIZE_INPUTOUTPUT;
    } else {
        return misuse(ACL_ERROR_INVALID_PARAM, "option %d is not emulated as %zu", option, number);
    }
    return ACL_SUCCESS;
}
