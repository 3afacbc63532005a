// A stand-in for cuBLAS and cuBLASLt. It multiplies nothing, and records each product's arguments and SM count target.
// As the real ones do, it refuses a missing object, a negative target and an attribute of the wrong size.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NOT_INITIALIZED = 1, INVALID_VALUE = 7 };

int version[3] = {13, 1, 0};
// What a call with a target returns, and how many algorithms are found for one.
int status_with_target, algorithms_with_target = 1;
// A product takes this long, and does not end while `is_stalled`.
volatile int microseconds, is_stalled;
int calls;
__thread int64_t arguments[23];
__thread int target;
int last_target(void) { return target; }
int64_t last_argument(int index) { return arguments[index]; }

static int property(int which, int *value) { return which > 2 ? INVALID_VALUE : (*value = version[which], 0); }
int cublasGetProperty(int which, int *value) { return property(which, value); }
int cublasLtGetProperty(int which, int *value) { return property(which, value); }

// Every object is an array of attributes, with the size of a real descriptor. A handle's target is its first.
int64_t *create(void) { return calloc(32, 8); }
int cublasGetSmCountTarget(int64_t *handle, int *value) { return handle ? (*value = *handle, 0) : NOT_INITIALIZED; }
int cublasSetSmCountTarget(int64_t *handle, int value) {
  return !handle ? NOT_INITIALIZED : value < 0 ? INVALID_VALUE : (*handle = value, 0);
}
static int get(int64_t *object, int attribute, void *value, size_t size, size_t *written, size_t right_size) {
  if (!object || size != right_size) return INVALID_VALUE;
  memcpy(value, &object[attribute], *written = size);
  return 0;
}
int cublasLtMatmulDescGetAttribute(int64_t *object, int attribute, void *value, size_t size, size_t *written) {
  return get(object, attribute, value, size, written, 4);
}
int cublasLtMatrixLayoutGetAttribute(int64_t *object, int attribute, void *value, size_t size, size_t *written) {
  return get(object, attribute, value, size, written, attribute >= 2 && attribute <= 4 ? 8 : 4);
}
int cublasLtMatmulDescSetAttribute(int64_t *object, int attribute, int *value, size_t size) {
  return !object || size != 4 || *value < 0 ? INVALID_VALUE : (object[attribute] = *value, 0);
}

static int record(int64_t *object, int attribute, int64_t *given) {
  __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED);
  if (!object) return NOT_INITIALIZED;
  do usleep(microseconds);
  while (is_stalled);
  memcpy(arguments, given, sizeof arguments);
  target = object[attribute];
  return target ? status_with_target : 0;
}

// Each function takes as many words as the longest. The tests know which of them mean something.
#define WORDS(t) t a0, t a1, t a2, t a3, t a4, t a5, t a6, t a7, t a8, t a9, t a10, t a11, t a12, t a13, t a14, t a15, \
  t a16, t a17, t a18, t a19, t a20, t a21, t a22
#define PRODUCT(name) int name(WORDS(int64_t)) { return record((int64_t *)a0, 0, (int64_t[]){WORDS()}); }
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasHgemm)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasHgemmStridedBatched)
PRODUCT(cublasGemmStridedBatchedEx)
int cublasLtMatmul(WORDS(int64_t)) { return record((int64_t *)a1, 15, (int64_t[]){WORDS()}); }
int cublasLtMatmulAlgoGetHeuristic(WORDS(int64_t)) {
  int status = record((int64_t *)a1, 15, (int64_t[]){WORDS()});
  *(int *)a9 = status ? 0 : target ? algorithms_with_target : 1;
  return status;
}
