/* A libcuda that runs nothing and remembers each launch, for Triton's real launcher to call. */
#include <stdint.h>
#include <string.h>

enum { MOST_LAUNCHES = 8, MOST_PARAMETERS = 128 };

/* The test fills in the sizes of each launch's parameters, ending with 0, and reads the rest. */
int parameter_bytes[MOST_LAUNCHES][MOST_PARAMETERS];
uint64_t parameters[MOST_LAUNCHES][MOST_PARAMETERS];
unsigned shapes[MOST_LAUNCHES][7]; /* Grid, block, shared bytes. */
uint64_t streams[MOST_LAUNCHES];
int launches;

int cuLaunchKernelEx(const unsigned *config, void *function, void **values, void **extra) {
    int launch = launches++ % MOST_LAUNCHES;
    memcpy(shapes[launch], config, sizeof shapes[launch]);
    memcpy(&streams[launch], config + 8, sizeof streams[launch]);
    for (int i = 0; parameter_bytes[launch][i]; i++) {
        parameters[launch][i] = 0;
        memcpy(&parameters[launch][i], values[i], parameter_bytes[launch][i]);
    }
    return 0;
}

#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
GIVES(cuCtxGetCurrent, uintptr_t, 1)
GIVES(cuModuleLoadData, uintptr_t, 1)
GIVES(cuModuleGetFunction, uintptr_t, 1)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuDeviceGetAttribute, int, 227 * 1024)

int cuFuncGetAttribute(int *result, int attribute) {
    *result = attribute == 0 ? 1024 : 0; /* Attribute 0 is the most threads in a block. */
    return 0;
}

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttribute)
