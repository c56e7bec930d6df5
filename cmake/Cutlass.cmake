# CUTLASS's headers: those under CUTLASS_ROOT or installed, or else those in the Python package nvidia-cutlass.
function(find_cutlass)
  set(in_package cutlass_library/source/include)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('cutlass_library').origin)"
    OUTPUT_VARIABLE module ERROR_QUIET)
  string(REGEX REPLACE "cutlass_library/__init__.py\n$" "${in_package}" installed "${module}")
  find_path(CUTLASS_INCLUDE_DIR cute/tensor.hpp HINTS ${CUTLASS_ROOT}/include ${installed} NO_CACHE)
  if(NOT CUTLASS_INCLUDE_DIR)
    set(CUTLASS_INCLUDE_DIR ${PROJECT_BINARY_DIR}/cutlass/${in_package})
    if(NOT EXISTS ${CUTLASS_INCLUDE_DIR})
      execute_process(COMMAND ${Python_EXECUTABLE} -m pip install --quiet --no-deps --no-compile
                              --target ${PROJECT_BINARY_DIR}/cutlass -r ${PROJECT_SOURCE_DIR}/cmake/cutlass.txt)
    endif()
    if(NOT EXISTS ${CUTLASS_INCLUDE_DIR})
      message(FATAL_ERROR "A build for sm_90 needs CUTLASS 4, which pip could not fetch. Set CUTLASS_ROOT to a copy.")
    endif()
  endif()
  set(CUTLASS_INCLUDE_DIR ${CUTLASS_INCLUDE_DIR} PARENT_SCOPE)
endfunction()
find_cutlass()
