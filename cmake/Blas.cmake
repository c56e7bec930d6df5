# OpenBLAS, as the target sumexp_blas. The Python package prefers the build in scipy-openblas32, which its wheel carries.
if(SUMEXP_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import scipy_openblas32 as blas; print(blas.get_lib_dir())"
    OUTPUT_VARIABLE blas_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(OpenBLAS CONFIG REQUIRED HINTS ${blas_folder}/cmake/openblas)

add_library(sumexp_blas INTERFACE IMPORTED GLOBAL)
target_include_directories(sumexp_blas INTERFACE ${OpenBLAS_INCLUDE_DIRS})
target_link_libraries(sumexp_blas INTERFACE ${OpenBLAS_LIBRARIES})
if(OpenBLAS_LIBRARIES MATCHES "scipy_openblas")
  target_compile_definitions(sumexp_blas INTERFACE SUMEXP_SCIPY_OPENBLAS)
endif()
