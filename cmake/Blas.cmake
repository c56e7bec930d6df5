# OpenBLAS. The Python package prefers the build in scipy-openblas32, which its wheel carries.
if(SUMEXP_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import scipy_openblas32 as blas; print(blas.get_lib_dir())"
    OUTPUT_VARIABLE blas_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(OpenBLAS CONFIG REQUIRED HINTS ${blas_folder}/cmake/openblas)

# Only its one caller gets its flags. They differ from build to build, and would make ccache preprocess every source.
target_link_libraries(sumexp PRIVATE ${OpenBLAS_LIBRARIES})
set_source_files_properties(tensor/cpu/blas.cpp PROPERTIES INCLUDE_DIRECTORIES "${OpenBLAS_INCLUDE_DIRS}")
if(OpenBLAS_LIBRARIES MATCHES "scipy_openblas")
  set_source_files_properties(tensor/cpu/blas.cpp PROPERTIES COMPILE_DEFINITIONS SUMEXP_SCIPY_OPENBLAS)
endif()
