file(GLOB sources CONFIGURE_DEPENDS core/*.cpp plan/*.cpp api/*.cpp)
add_library(sumexp ${sources})
add_library(sumexp::sumexp ALIAS sumexp)
target_compile_features(sumexp PUBLIC cxx_std_20)
target_include_directories(sumexp PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
target_compile_definitions(sumexp PRIVATE SUMEXP_HAS_CUDA=$<BOOL:${SUMEXP_CUDA}>)

include(cpu/sources.cmake)
if(SUMEXP_CUDA)
  include(cuda/sources.cmake)
endif()

# A small call spends much of its time copying views and layouts. By default GCC does that with x86's string
# instructions, which take longer to start than memcpy takes in all.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(sumexp PUBLIC $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-mstringop-strategy=libcall>)
endif()
