file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp ${CMAKE_CURRENT_LIST_DIR}/*.cu)
target_sources(sumexp PRIVATE ${cuda_sources})
target_link_libraries(sumexp PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})

foreach(op Softmax LogSoftmax SoftmaxBackward LogSoftmaxBackward LogSumExp CrossEntropy SoftCrossEntropy TokenEntropy
           KlDivergence Sum)
  foreach(kind lanes narrow direct)
    file(CONFIGURE OUTPUT row_kernels/${op}_${kind}.cu CONTENT [[
#include "cuda/instances/row_kernels.cuh"
namespace sumexp {
template const void* gpu::row_kernel<ops::@op@, plan::Kernel::@kind@>(const plan::KernelForm&);
}
]] @ONLY)
    target_sources(sumexp PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/row_kernels/${op}_${kind}.cu)
  endforeach()
endforeach()
