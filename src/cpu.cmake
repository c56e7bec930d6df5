include(Blas)
include(CpuDependencies)

target_link_libraries(sumexp PRIVATE hwy::hwy TBB::tbb)

# Every source in vector/ is compiled once for each instruction set. See runtime/cpu/targets.hpp.
set(cpu_targets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND cpu_targets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -maes -mpclmul)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512vl -mavx512dq -mavx512bw -mavx512cd)
  # With generic tuning GCC copies a struct of vectors 16 bytes at a time, which stalls the next whole load.
  list(APPEND avx2_flags -mtune=skylake-avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  set(portable_flags -march=armv8-a+crypto) # Highway 1.0 asks for it; no such instruction is used
endif()
set_property(GLOBAL PROPERTY SUMEXP_CPU_TARGETS ${cpu_targets})

file(GLOB vector_sources CONFIGURE_DEPENDS */cpu/vector/*.cpp)
set_source_files_properties(tensor/cpu/vector/copies.cpp tensor/cpu/vector/arithmetic.cpp
  rows/cpu/vector/scores.cpp PROPERTIES COMPILE_OPTIONS -O3)
# In a sanitized build these checks keep every local struct of vectors in memory, and the files take 20 times as long.
set_source_files_properties(rows/cpu/vector/fold_kernels.cpp rows/cpu/vector/emit_kernels.cpp
  rows/cpu/vector/kernels.cpp PROPERTIES COMPILE_OPTIONS
  "-fno-sanitize=null,alignment,object-size,vptr,pointer-overflow,bool;-fno-sanitize-address-use-after-scope")
foreach(name IN LISTS cpu_targets)
  add_library(sumexp_${name} OBJECT ${vector_sources})
  target_include_directories(sumexp_${name} PRIVATE $<TARGET_PROPERTY:sumexp,INCLUDE_DIRECTORIES>)
  target_compile_definitions(sumexp_${name} PRIVATE SUMEXP_TARGET=${name} HWY_COMPILE_ONLY_STATIC)
  # Always optimized, so that no shared inline function is left as a copy that needs this instruction set.
  # Contraction is off so that a tail rounds as the body does.
  target_compile_options(sumexp_${name} PRIVATE ${${name}_flags} -O2 -ffp-contract=off -fno-math-errno -Wno-psabi)
  target_link_libraries(sumexp_${name} PRIVATE hwy::hwy)
  target_sources(sumexp PRIVATE $<TARGET_OBJECTS:sumexp_${name}>)
endforeach()
