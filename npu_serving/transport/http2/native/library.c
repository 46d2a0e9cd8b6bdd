/* Finding libnghttp2 at run time. */
#include "library.h"

#include <dlfcn.h>

struct library ng;

#define FIND(result, name, ...) \
    if (!(ng.name = (result (*)(__VA_ARGS__))dlsym(library, "nghttp2_" #name))) return dlerror();

const char *load_library(void) {
    void *library = dlopen("libnghttp2.so.14", RTLD_NOW | RTLD_LOCAL);
    if (!library) return dlerror();
    NG_FUNCTIONS(FIND)
    return NULL;
}
