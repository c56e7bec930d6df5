file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp ${CMAKE_CURRENT_LIST_DIR}/*.cu)
target_sources(sumexp PRIVATE ${cuda_sources})
target_link_libraries(sumexp PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/inventory.cpp PROPERTIES
  COMPILE_DEFINITIONS SUMEXP_CUDA_ARCHITECTURES="${architectures}")

foreach(op Softmax LogSoftmax SoftmaxBackward LogSoftmaxBackward LogSumExp CrossEntropy SoftCrossEntropy TokenEntropy
           KlDivergence Sum)
  foreach(kinds "lanes" "looping;narrow;direct;stream")
    list(GET kinds 0 first)
    list(TRANSFORM kinds REPLACE ".+" "SUMEXP_INSTANTIATE_ROW_KERNELS(${op}, \\0)")
    list(JOIN kinds "\n" lines)
    file(CONFIGURE OUTPUT row_kernels/${op}_${first}.cu CONTENT "#include \"cuda/instances/row_kernels.cuh\"\n${lines}\n")
    target_sources(sumexp PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/row_kernels/${op}_${first}.cu)
  endforeach()
endforeach()
