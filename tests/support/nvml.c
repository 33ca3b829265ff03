/* A stand-in for NVIDIA's management library, so that the real pynvml bindings can be driven without a GPU.
 *
 * GPU 0 answers everything. GPU 1 has no power or load readings, and only the older temperature call.
 * While the file named by FAKE_NVML_STATE holds one of these words, it misbehaves:
 * lost (GPU 1 vanishes), unified (GPU 1 has no memory of its own), forbidden (its memory is secret), mismatch. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, GPU_IS_LOST = 15, VERSION_MISMATCH = 18 };
#define GB (1ULL << 30)
#define SECOND(handle) ((long)(handle) == 2)
#define UNLESS_LOST(handle) if (SECOND(handle) && state_is("lost")) return GPU_IS_LOST

static int state_is(const char *word) {
    char found[32] = "";
    const char *path = getenv("FAKE_NVML_STATE");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (!file) return 0;
    int matched = fscanf(file, "%31s", found) == 1 && strcmp(found, word) == 0;
    fclose(file);
    return matched;
}

int nvmlInitWithFlags(unsigned flags) { return state_is("mismatch") ? VERSION_MISMATCH : OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)(long)(index + 1);
    return OK;
}

int nvmlDeviceGetName(void *handle, char *name, unsigned size) {
    UNLESS_LOST(handle);
    snprintf(name, size, "%s", SECOND(handle) ? "Stand-in GPU 8G" : "Stand-in GPU 24G");
    return OK;
}

int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    UNLESS_LOST(handle);
    snprintf(uuid, size, "%s", SECOND(handle) ? "GPU-bbbb-2222" : "GPU-aaaa-1111");
    return OK;
}

/* total, free, used */
int nvmlDeviceGetMemoryInfo(void *handle, unsigned long long memory[3]) {
    UNLESS_LOST(handle);
    if (SECOND(handle) && state_is("unified")) return NOT_SUPPORTED;
    if (SECOND(handle) && state_is("forbidden")) return NO_PERMISSION;
    memory[0] = SECOND(handle) ? 8 * GB : 24 * GB;
    memory[2] = SECOND(handle) ? 1 * GB : 9 * GB;
    memory[1] = memory[0] - memory[2];
    return OK;
}

/* processor, memory */
int nvmlDeviceGetUtilizationRates(void *handle, unsigned rates[2]) {
    UNLESS_LOST(handle);
    if (SECOND(handle)) return NOT_SUPPORTED;
    rates[0] = 63;
    rates[1] = 20;
    return OK;
}

/* version, sensor, degrees */
int nvmlDeviceGetTemperatureV(void *handle, int temperature[3]) {
    UNLESS_LOST(handle);
    if (SECOND(handle)) return NOT_SUPPORTED;
    temperature[2] = 71;
    return OK;
}

int nvmlDeviceGetTemperature(void *handle, unsigned sensor, unsigned *degrees) {
    UNLESS_LOST(handle);
    *degrees = 40;
    return OK;
}

int nvmlDeviceGetPowerUsage(void *handle, unsigned *milliwatts) {
    UNLESS_LOST(handle);
    *milliwatts = 215500;
    return SECOND(handle) ? NO_PERMISSION : OK;
}

int nvmlDeviceGetEnforcedPowerLimit(void *handle, unsigned *milliwatts) {
    UNLESS_LOST(handle);
    *milliwatts = 350000;
    return SECOND(handle) ? NOT_SUPPORTED : OK;
}
