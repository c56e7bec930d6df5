# A source's folder says how it is compiled: cuda/ only with CUDA, sm90/ only for that chip, and cpu/vector/ once for each instruction set.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp)
list(FILTER sources EXCLUDE REGEX "/(cuda|sm90|vector)/")
add_library(sumexp ${sources})
add_library(sumexp::sumexp ALIAS sumexp)
target_compile_features(sumexp PUBLIC cxx_std_20)
target_include_directories(sumexp PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
target_compile_definitions(sumexp PRIVATE SUMEXP_HAS_CUDA=$<BOOL:${SUMEXP_CUDA}>)

include(cpu.cmake)
if(SUMEXP_CUDA)
  include(cuda.cmake)
endif()
set_property(SOURCE head/operands.cpp head/sweep.cpp APPEND PROPERTY
             COMPILE_DEFINITIONS SUMEXP_HAS_FUSED_MATMUL=$<TARGET_EXISTS:sumexp_sm90>)

# Position-independent code is otherwise not inlined, even within its file.
target_compile_options(sumexp PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)

# A small call spends much of its time copying views and layouts. By default GCC does that with x86's string
# instructions, which take longer to start than memcpy takes in all.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(sumexp PUBLIC $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-mstringop-strategy=libcall>)
endif()
