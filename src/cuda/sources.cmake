file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp ${CMAKE_CURRENT_LIST_DIR}/*.cu)
target_sources(sumexp PRIVATE ${cuda_sources})
target_link_libraries(sumexp PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})

foreach(op Softmax LogSoftmax SoftmaxBackward LogSoftmaxBackward LogSumExp CrossEntropy SoftCrossEntropy TokenEntropy
           KlDivergence Sum)
  file(CONFIGURE OUTPUT tile_kernels/${op}.cu CONTENT [[
#include "cuda/instances/tile_kernels.cuh"
template const void* sumexp::gpu::tile_kernel_for<sumexp::ops::@op@>(sumexp::DType, std::optional<sumexp::DType>);
]] @ONLY)
  target_sources(sumexp PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/tile_kernels/${op}.cu)
endforeach()
