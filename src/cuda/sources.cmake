file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp ${CMAKE_CURRENT_LIST_DIR}/*.cu)
target_sources(sumexp PRIVATE ${cuda_sources})
target_link_libraries(sumexp PRIVATE CUDA::cudart_static)
