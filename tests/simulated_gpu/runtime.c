// A stand-in for the CUDA runtime, which LD_PRELOAD puts in front of the real one.
//
// Device memory is host memory, and everything is finished as soon as it is asked for. A function may name only the
// first of its real parameters, since the caller cleans up the rest.

#include <driver_types.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#define MAX_CARDS 16
#define MAX_PINNED_BLOCKS 65536
#define CARD_BYTES (40ul << 30)
#define SUCCEEDS(name) int name() { return cudaSuccess; }
#define ANSWERS(name, parameters, answer) int name parameters { answer; return cudaSuccess; }

long waits;  // counts.py reads this.

static __thread int current_card;
static __thread int last_error;
static int has_context[MAX_CARDS];
static struct { char *start; size_t size; } pinned[MAX_PINNED_BLOCKS];
static int pinned_count;

// Devices.

int visible_cards(void) {
    const char *cards = getenv("ANYRANK_SIMULATED_GPUS");
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (!list)
        return cards ? atoi(cards) : 0;
    int count = list[0] != '\0';
    for (; *list; list++)
        count += *list == ',';
    return count;
}

// torch remembers this answer, also through a fork. So it is the machine's count, whatever a process may see of it.
ANSWERS(cudaGetDeviceCount, (int *count), *count = atoi(getenv("ANYRANK_SIMULATED_GPUS") ?: "0"))
ANSWERS(cudaGetDevice, (int *card), *card = current_card)
ANSWERS(cudaDriverGetVersion, (int *version), *version = 13000)
ANSWERS(cudaRuntimeGetVersion, (int *version), *version = 13000)
ANSWERS(cudaDeviceGetAttribute, (int *value), *value = 1)
ANSWERS(cudaDeviceCanAccessPeer, (int *can), *can = 0)
ANSWERS(cuCtxGetCurrent, (void **context), *context = has_context[current_card] ? has_context : NULL)
ANSWERS(cuDevicePrimaryCtxGetState, (int card, unsigned *flags, int *is_active), *flags = 0; *is_active = has_context[card])
SUCCEEDS(cuInit)

int cudaSetDevice(int card) {
    if (card >= visible_cards())
        return last_error = cudaErrorInvalidDevice;
    current_card = card;
    // Choosing a card starts a context on it. gloo's threads choose card 0, but NCCL, which they play, would not.
    char thread[16];
    prctl(PR_GET_NAME, thread);
    has_context[card] |= !strstr(thread, "gloo");
    return cudaSuccess;
}

// These are an A100's, which decides among other things what kernel runs attention.
int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated GPU",
        .major = 8,
        .totalGlobalMem = CARD_BYTES,
        .multiProcessorCount = 108,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 163 << 10,
    };
    return cudaSuccess;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *properties) { return cudaGetDeviceProperties(properties); }

// Memory.

int cudaMalloc(void **pointer, size_t size) {
    has_context[current_card] = 1;
    return posix_memalign(pointer, 512, size) ? (last_error = cudaErrorMemoryAllocation) : cudaSuccess;
}

int cudaHostAlloc(void **pointer, size_t size) {
    if (pinned_count >= MAX_PINNED_BLOCKS || cudaMalloc(pointer, size))
        return last_error = cudaErrorMemoryAllocation;
    int number = __atomic_fetch_add(&pinned_count, 1, __ATOMIC_SEQ_CST);
    pinned[number].start = *pointer;
    pinned[number].size = size;
    return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const char *pointer) {
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    for (int number = 0; number < pinned_count; number++)
        if (pinned[number].start <= pointer && pointer < pinned[number].start + pinned[number].size)
            attributes->type = cudaMemoryTypeHost;
    return cudaSuccess;
}

ANSWERS(cudaFree, (void *pointer), free(pointer))
SUCCEEDS(cudaFreeHost)  // A pinned block is never given back, so that the list above stays true.
ANSWERS(cudaMemGetInfo, (size_t *unused, size_t *total), *unused = *total = CARD_BYTES)
ANSWERS(cudaMemcpy, (void *to, const void *from, size_t size), memmove(to, from, size))
ANSWERS(cudaMemcpyAsync, (void *to, const void *from, size_t size), memmove(to, from, size))
ANSWERS(cudaMemsetAsync, (void *to, int value, size_t size), memset(to, value, size))

// Streams and events.

ANSWERS(cudaStreamSynchronize, (), waits++)
ANSWERS(cudaDeviceSynchronize, (), waits++)
ANSWERS(cudaEventSynchronize, (), waits++)
ANSWERS(cudaStreamCreateWithPriority, (void **stream), *stream = malloc(1))
ANSWERS(cudaEventCreate, (void **event), *event = malloc(1))
ANSWERS(cudaEventCreateWithFlags, (void **event), *event = malloc(1))
ANSWERS(cudaEventDestroy, (void *event), free(event))
ANSWERS(cudaEventElapsedTime, (float *milliseconds), *milliseconds = 1)
ANSWERS(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), *least = 0; *greatest = -3)
ANSWERS(cudaStreamIsCapturing, (void *stream, int *status), *status = cudaStreamCaptureStatusNone)
ANSWERS(cudaStreamGetCaptureInfo, (void *stream, int *status), *status = cudaStreamCaptureStatusNone)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// Kernels. One that kernels.py has not replaced raises an error, and so can never pass for a result.

int cudaLaunchKernel() { return last_error = cudaErrorNoKernelImageForDevice; }
int cudaLaunchKernelExC() { return cudaLaunchKernel(); }
int __cudaLaunchKernel() { return cudaLaunchKernel(); }
SUCCEEDS(__cudaGetKernel)

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = cudaSuccess;
    return error;
}
