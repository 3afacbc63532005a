// Runs chains of kernels and copies, each step of which needs the one before, on every kind of stream. Prints for each
// chain the fraction of its result that is wrong, and on standard error the number of SMs that its last kernel ran on.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

#define CHECK(call) \
  if (int status = (call)) fprintf(stderr, "%s: %d\n", #call, status), exit(1)

const int BLOCKS = 1024, THREADS = 256, N = BLOCKS * THREADS, STEPS = 300, MAX_SMS = 256;
const size_t BYTES = N * sizeof(unsigned);

__global__ void step(const unsigned *from, unsigned *to, int *used) {
  cudaGridDependencySynchronize();
  int at = blockIdx.x * THREADS + threadIdx.x, sm;
  asm("mov.u32 %0, %%smid;" : "=r"(sm));
  // The driver may number the SMs differently from one kernel to the next, so each step leaves a mark of its own.
  used[sm] = used[MAX_SMS - 1] = from[1];
  __nanosleep(20000);
  to[at] = from[(at + 777) % N] * 3 + at;
}

struct Chain {
  unsigned *a, *b;
  int *used;

  Chain() {
    CHECK(cudaMalloc(&a, BYTES) | cudaMalloc(&b, BYTES) | cudaMalloc(&used, MAX_SMS * sizeof(int)));
    CHECK(cudaMemset(a, 0, BYTES) | cudaMemset(used, 0, MAX_SMS * sizeof(int)) | cudaDeviceSynchronize());
  }

  void advance(cudaStream_t kernel_on, cudaStream_t copy_on, cudaLaunchAttribute attribute = {}) {
    cudaLaunchConfig_t config = {BLOCKS, THREADS, 0, kernel_on, &attribute, 1};
    CHECK(cudaLaunchKernelEx(&config, step, a, b, used));
    CHECK(cudaMemcpyAsync(a, b, BYTES, cudaMemcpyDeviceToDevice, copy_on));
  }
};

std::vector<unsigned> right(N);
const char *separator = "[";
std::mutex results;

// `work` takes the chain through STEPS steps, and waits for them in its own way.
template <class Work>
void check(Work work) {
  Chain chain;
  work(chain);
  // A stream that waits for no other, so that the copy does not hide a wait that ended too soon.
  cudaStream_t reader;
  std::vector<unsigned> result(N);
  std::vector<int> used(MAX_SMS);
  CHECK(cudaStreamCreateWithFlags(&reader, cudaStreamNonBlocking));
  CHECK(cudaMemcpyAsync(result.data(), chain.b, BYTES, cudaMemcpyDeviceToHost, reader));
  CHECK(cudaMemcpyAsync(used.data(), chain.used, MAX_SMS * sizeof(int), cudaMemcpyDeviceToHost, reader));
  CHECK(cudaStreamSynchronize(reader));
  double wrong = 0;
  for (int at = 0; at < N; at++) wrong += result[at] != right[at];
  std::lock_guard<std::mutex> lock(results);
  fprintf(stderr, "%d ", int(std::count(used.begin(), used.end() - 1, used.back())));
  printf("%s%g", separator, wrong / N);
  separator = ", ";
}

void check_all() {
  cudaStream_t blocking, own, other;
  CHECK(cudaStreamCreate(&blocking));
  CHECK(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking));
  CHECK(cudaStreamCreateWithPriority(&other, cudaStreamNonBlocking, -1));
  auto on = [](cudaStream_t kernel_on, cudaStream_t copy_on, cudaLaunchAttribute attribute = {}) {
    return [=](Chain &chain) {
      for (int i = 0; i < STEPS; i++) chain.advance(kernel_on, copy_on, attribute);
      CHECK(cudaStreamSynchronize(copy_on));
    };
  };
  check(on(own, own));
  // The legacy stream and a blocking one wait for each other.
  check(on(cudaStreamLegacy, blocking));
  check(on(blocking, cudaStreamLegacy));
  check([&](Chain &chain) { std::thread(on(cudaStreamPerThread, cudaStreamPerThread), std::ref(chain)).join(); });
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension}, early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  cluster.val.clusterDim = {4, 1, 1};
  early.val.programmaticStreamSerializationAllowed = 1;
  check(on(other, other, cluster));
  check(on(own, own, early));

  // Each way of waiting, just after a kernel.
  for (int way = 0; way < 3; way++)
    check([&](Chain &chain) {
      for (int i = 1; i < STEPS; i++) chain.advance(own, own);
      step<<<BLOCKS, THREADS, 0, own>>>(chain.a, chain.b, chain.used);
      if (way == 0) CHECK(cudaDeviceSynchronize());
      if (way == 1) CHECK(cudaStreamSynchronize(own));
      while (way == 2 && cudaStreamQuery(own) == cudaErrorNotReady) continue;
    });

  // The launches of one executable graph run in order, also on different streams.
  check([&](Chain &chain) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    CHECK(cudaStreamBeginCapture(own, cudaStreamCaptureModeGlobal));
    chain.advance(own, own, cluster), chain.advance(own, own, early);
    CHECK(cudaStreamEndCapture(own, &graph));
    CHECK(cudaGraphInstantiate(&executable, graph));
    for (int i = 0; i < STEPS / 2; i++) CHECK(cudaGraphLaunch(executable, i % 2 ? own : other));
    CHECK(cudaStreamSynchronize(own));
  });

  // A graph follows the replacement of its child.
  check([&](Chain &chain) {
    Chain unused;
    cudaGraph_t parent, children[2];
    cudaGraphNode_t node;
    cudaGraphExec_t executable;
    for (int i = 0; i < 2; i++) {
      CHECK(cudaStreamBeginCapture(own, cudaStreamCaptureModeGlobal));
      (i ? chain : unused).advance(own, own);
      CHECK(cudaStreamEndCapture(own, &children[i]));
    }
    CHECK(cudaGraphCreate(&parent, 0));
    CHECK(cudaGraphAddChildGraphNode(&node, parent, nullptr, 0, children[0]));
    CHECK(cudaGraphInstantiate(&executable, parent));
    CHECK(cudaGraphLaunch(executable, own));
    CHECK(cudaGraphExecChildGraphNodeSetParams(executable, node, children[1]));
    for (int i = 0; i < STEPS; i++) CHECK(cudaGraphLaunch(executable, own));
    CHECK(cudaStreamSynchronize(own));
  });

  // Eight threads at once, each of which destroys its streams while they have work.
  auto on_new_streams = [](Chain &chain) {
    for (int i = 0; i < STEPS / 10; i++) {
      cudaStream_t stream;
      cudaEvent_t end;
      CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) | cudaEventCreate(&end));
      for (int j = 0; j < 10; j++) chain.advance(stream, stream);
      CHECK(cudaEventRecord(end, stream));
      CHECK(cudaStreamDestroy(stream));
      CHECK(cudaEventSynchronize(end));
    }
  };
  std::vector<std::thread> threads;
  for (int i = 0; i < 8; i++) threads.emplace_back([&] { check(on_new_streams); });
  for (auto &thread : threads) thread.join();
}

int main() {
  for (int i = 0; i < STEPS; i++) {
    std::vector<unsigned> next(N);
    for (int at = 0; at < N; at++) next[at] = right[(at + 777) % N] * 3 + at;
    right.swap(next);
  }
  check_all();
  CHECK(cudaDeviceReset());
  check_all();
  puts("]");
}
