#include "core/explain.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"
#include "tensor/cuda/matmul.hpp"
#include "tensor/cuda/matmul_kernels.cuh"

namespace sumexp::gpu {
namespace {

using MatmulKernel = void (*)(plan::MatmulArguments);

template <class T>
MatmulKernel kernel_for(const plan::MatmulPlan& plan) {
  if (plan.strategy == plan::MatmulStrategy::rows) {
    return plan.rows == 1 ? multiply_by_rows<T, 1> : plan.rows == 4 ? multiply_by_rows<T, 4> : multiply_by_rows<T, 8>;
  }
  constexpr int kWidth = kPacketBytes / sizeof(T);
  if (plan.width == 1) return plan.rows == 1 ? multiply_by_dots<T, 1, 1> : multiply_by_dots<T, 4, 1>;
  return plan.rows == 1 ? multiply_by_dots<T, 1, kWidth> : multiply_by_dots<T, 4, kWidth>;
}

struct AddressList {
  plan::KernelMatrix matrices[3];
  int element_bytes[3];
  std::uint32_t count;
  void** addresses;
};

__global__ void list_addresses_kernel(const __grid_constant__ AddressList list) {
  const std::uint32_t batch = blockIdx.x * blockDim.x + threadIdx.x;
  await_previous_kernel();
  for (int i = 0; i < 3 && batch < list.count; ++i) {
    const plan::KernelMatrix& matrix = list.matrices[i];
    list.addresses[i * list.count + batch] =
        static_cast<char*>(matrix.data) + matrix.batch(batch) * list.element_bytes[i];
  }
}

}  // namespace

void list_addresses(const MatmulProblem& problem, void** addresses, Device device, const Context& context) {
  AddressList list{{}, {}, static_cast<std::uint32_t>(problem.batch.product()), addresses};
  int next = 0;
  for (const MatrixOperand* matrix : {&problem.a, &problem.b, &problem.out}) {
    list.element_bytes[next] = size_of(matrix->dtype);
    list.matrices[next++] = plan::kernel_matrix(*matrix, problem.batch);
  }
  launch(list_addresses_kernel, list, {(list.count + 127) / 128, 128}, limits_of(device, context), context.stream);
}

void run_matmul(const MatmulProblem& problem, Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  const plan::MatmulPlan plan = plan::plan_matmul(problem, limits, context.hints);
  if (explains(context, "matmul on ", device, ": ", problem, ", ", plan)) return;
  note_use({problem.a.data, problem.b.data, problem.out.data}, context.stream);
  if (plan.strategy == plan::MatmulStrategy::library) return multiply_with_cublas(problem, device, context);
  const MatmulKernel kernel = visit_floating(problem.a.dtype, [&]<class T>(T) { return kernel_for<T>(plan); });
  launch(kernel, plan.arguments, {plan.blocks, plan.threads, plan.shared_bytes}, limits, context.stream);
}

}  // namespace sumexp::gpu
