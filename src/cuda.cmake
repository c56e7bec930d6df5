file(GLOB cuda_sources CONFIGURE_DEPENDS */cuda/*.cpp */cuda/*.cu)
target_sources(sumexp PRIVATE ${cuda_sources})
target_link_libraries(sumexp PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(runtime/cuda/inventory.cpp PROPERTIES
  COMPILE_DEFINITIONS SUMEXP_CUDA_ARCHITECTURES="${architectures}")

foreach(op Softmax LogSoftmax SoftmaxBackward LogSoftmaxBackward LogSumExp CrossEntropy SoftCrossEntropy
           MaskedSoftCrossEntropy TokenEntropy KlDivergence JensenShannon Sum)
  foreach(kinds "lanes" "looping;narrow;direct;stream")
    list(GET kinds 0 first)
    list(TRANSFORM kinds REPLACE ".+" "SUMEXP_INSTANTIATE_ROW_KERNELS(${op}, \\0)")
    list(JOIN kinds "\n" lines)
    file(CONFIGURE OUTPUT row_kernels/${op}_${first}.cu CONTENT "#include \"rows/cuda/row_kernels.cuh\"\n${lines}\n")
    target_sources(sumexp PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/row_kernels/${op}_${first}.cu)
  endforeach()
endforeach()
