// Calls each function of cuBLAS that gpushare replaces, and prints the fraction of each result that is wrong.
// The inputs are small integers, so every type holds the right sums exactly.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(call) \
  if (int status = (call)) fprintf(stderr, "%s: %d\n", #call, status), exit(1)

const int K = 192, BATCHES = 2;
const char *separator = "[";

// Multiplies an m by K and a K by n matrix. Those of a batch share their inputs.
template <class T, class Multiply>
void check(int m, int n, int batches, Multiply multiply) {
  std::vector<T> a(m * K), b(K * n), c(m * n * batches);
  for (int i = 0; i < m * K; i++) a[i] = float((i % m % 7 + i / m) % 3 - 1);
  for (int i = 0; i < K * n; i++) b[i] = float((i / K % 5 + i % K) % 3 - 1);
  T *on_gpu[3];
  int index = 0;
  for (auto *matrix : {&a, &b, &c}) {
    CHECK(cudaMalloc(&on_gpu[index], matrix->size() * sizeof(T)));
    CHECK(cudaMemcpy(on_gpu[index++], matrix->data(), matrix->size() * sizeof(T), cudaMemcpyHostToDevice));
  }
  CHECK(cudaMemset(on_gpu[2], 0xff, c.size() * sizeof(T)));
  CHECK(multiply(on_gpu[0], on_gpu[1], on_gpu[2]));
  CHECK(cudaMemcpy(c.data(), on_gpu[2], c.size() * sizeof(T), cudaMemcpyDeviceToHost));
  for (T *matrix : on_gpu) CHECK(cudaFree(matrix));

  float right[7][5] = {};
  for (int i = 0; i < 7 * 5 * K; i++) {
    int row = i % 7, column = i / 7 % 5, k = i / 35;
    right[row][column] += float(a[k * m + row]) * float(b[column * K + k]);
  }
  double wrong = 0;
  for (size_t i = 0; i < c.size(); i++) wrong += float(c[i]) != right[i % m % 7][i / m % n % 5];
  printf("%s%g", separator, wrong / c.size());
  separator = ", ";
}

int main() {
  cublasHandle_t h;
  CHECK(cublasCreate(&h));
  const auto N = CUBLAS_OP_N;
  const auto F16 = CUDA_R_16F;
  const auto COMPUTE = CUBLAS_COMPUTE_32F;
  const float one = 1, zero = 0;
  const half half_one = one, half_zero = zero;
  const int m = 256, n = 128;
  check<float>(m, n, 1, [&](auto a, auto b, auto c) { return cublasSgemm(h, N, N, m, n, K, &one, a, m, b, K, &zero, c, m); });
  check<half>(m, n, 1, [&](auto a, auto b, auto c) {
    return cublasHgemm(h, N, N, m, n, K, &half_one, a, m, b, K, &half_zero, c, m);
  });
  check<half>(m, n, 1, [&](auto a, auto b, auto c) {
    return cublasSgemmEx(h, N, N, m, n, K, &one, a, F16, m, b, F16, K, &zero, c, F16, m);
  });
  check<half>(m, n, 1, [&](auto a, auto b, auto c) {
    return cublasGemmEx(h, N, N, m, n, K, &one, a, F16, m, b, F16, K, &zero, c, F16, m, COMPUTE, CUBLAS_GEMM_DEFAULT);
  });
  check<float>(m, n, BATCHES, [&](auto a, auto b, auto c) {
    return cublasSgemmStridedBatched(h, N, N, m, n, K, &one, a, m, 0, b, K, 0, &zero, c, m, m * n, BATCHES);
  });
  check<half>(m, n, BATCHES, [&](auto a, auto b, auto c) {
    return cublasHgemmStridedBatched(h, N, N, m, n, K, &half_one, a, m, 0, b, K, 0, &half_zero, c, m, m * n, BATCHES);
  });
  check<half>(m, n, BATCHES, [&](auto a, auto b, auto c) {
    return cublasGemmStridedBatchedEx(h, N, N, m, n, K, &one, a, F16, m, 0, b, F16, K, 0, &zero, c, F16, m, m * n,
                                      BATCHES, COMPUTE, CUBLAS_GEMM_DEFAULT);
  });

  // A program may choose an algorithm for one shape and use it for another, of which only one gets a target.
  cublasLtHandle_t lt;
  cublasLtMatmulDesc_t operation;
  cublasLtMatmulPreference_t preference;
  CHECK(cublasLtCreate(&lt));
  CHECK(cublasLtMatmulDescCreate(&operation, COMPUTE, CUDA_R_32F));
  CHECK(cublasLtMatmulPreferenceCreate(&preference));
  auto layout = [&](int rows, int columns) {
    cublasLtMatrixLayout_t made;
    CHECK(cublasLtMatrixLayoutCreate(&made, F16, rows, columns, rows));
    return made;
  };
  for (int chosen_for : {256, 1024, 2048}) {
    cublasLtMatmulHeuristicResult_t results[8];
    int found;
    auto result = layout(chosen_for, chosen_for);
    CHECK(cublasLtMatmulAlgoGetHeuristic(lt, operation, layout(chosen_for, K), layout(K, chosen_for), result, result,
                                         preference, 8, results, &found));
    for (int i = 0; i < found; i++)
      for (int size : {256, 1024, 2048})
        check<half>(size, size, 1, [&](auto a, auto b, auto c) {
          return cublasLtMatmul(lt, operation, &one, a, layout(size, K), b, layout(K, size), &zero, c,
                                layout(size, size), c, layout(size, size), &results[i].algo, nullptr, 0, 0);
        });
  }
  puts("]");
}
