/* A libcuda that prints what reaches it, to show how cuda-bindings passes our arguments on. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CONTEXT ((void *)0xC0)
#define MODULE ((void *)0xA0)
#define FUNCTION ((void *)0xF0)
#define INVALID_VALUE 1
#define INVALID_PTX 218
#define ERROR_LOG_BUFFER 5
#define ERROR_LOG_BUFFER_SIZE_BYTES 6

static void *current;

static int init(unsigned flags) { return flags != 0; }
static int device_get(int *device, int ordinal) { *device = ordinal; return 0; }
static int retain(void **context, int device) { *context = CONTEXT; return device; }
static int get_current(void **context) { *context = current; return 0; }
static int push(void *context) { current = context; return 0; }
static int pop(void **context) { *context = current; current = NULL; return 0; }
static int allocate(void **memory, size_t size) { return posix_memalign(memory, 256, size); }
static int release(void *memory) { free(memory); return 0; }
static int copy(void *to, const void *from, size_t size) { memcpy(to, from, size); return 0; }

/* It can't compile a square root. */
static int load(void **module, const char *ptx, unsigned count, int *options, void **values) {
    if (count != 2 || options[0] != ERROR_LOG_BUFFER || options[1] != ERROR_LOG_BUFFER_SIZE_BYTES)
        return INVALID_VALUE;
    if (strstr(ptx, "sqrt.")) {
        snprintf(values[0], (unsigned)(uintptr_t)values[1], "ptxas error: no square roots");
        return INVALID_PTX;
    }
    *module = MODULE;
    return current == CONTEXT && strstr(ptx, ".entry tilewise_kernel0(") ? 0 : INVALID_VALUE;
}

static int get_function(void **function, void *module, const char *name) {
    *function = FUNCTION;
    return module == MODULE && !strcmp(name, "tilewise_kernel0") ? 0 : INVALID_VALUE;
}

/* Whatever the PTX says, it negates a contiguous float32 array. */
static int launch(void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                  unsigned bz, unsigned shared, void *stream, void **parameters, void **extra) {
    if (function != FUNCTION || current != CONTEXT || extra) return INVALID_VALUE;
    struct { const float *x; float *y; uint64_t count; } *block = parameters[0];
    for (uint64_t i = 0; i < block->count; i++) block->y[i] = -block->x[i];
    printf("grid %u %u %u block %u %u %u shared %u stream %p\n", gx, gy, gz, bx, by, bz, shared, stream);
    fflush(stdout);
    return 0;
}

/* cuda-bindings 12.9 looks this up through itself. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found);

static const struct { const char *name; void *function; } exports[] = {
    {"cuInit", init}, {"cuDeviceGet", device_get}, {"cuDevicePrimaryCtxRetain", retain},
    {"cuCtxGetCurrent", get_current}, {"cuCtxPushCurrent", push}, {"cuCtxPopCurrent", pop},
    {"cuMemAlloc", allocate}, {"cuMemFree", release}, {"cuMemcpyHtoD", copy},
    {"cuMemcpyDtoH", copy}, {"cuModuleLoadDataEx", load}, {"cuModuleGetFunction", get_function},
    {"cuLaunchKernel", launch}, {"cuGetProcAddress", cuGetProcAddress_v2},
};

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    *function = NULL;
    for (size_t i = 0; i < sizeof exports / sizeof *exports; i++)
        if (!strcmp(name, exports[i].name)) *function = exports[i].function;
    return 0;
}
