include(FetchContent)
set(INSTALL_GTEST OFF)
FetchContent_Declare(GTest SYSTEM
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON
  FIND_PACKAGE_ARGS CONFIG)
FetchContent_MakeAvailable(GTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
add_executable(sumexp_tests ${test_sources})
target_include_directories(sumexp_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(sumexp_tests PRIVATE SUMEXP_HAS_CUDA=$<BOOL:${SUMEXP_CUDA}>)
set(skip_code 77)
set_source_files_properties(support/main.cpp PROPERTIES COMPILE_DEFINITIONS SUMEXP_SKIP_CODE=${skip_code})
target_compile_options(sumexp_tests PRIVATE -O1) # compiles in half the time
target_link_libraries(sumexp_tests PRIVATE sumexp GTest::gtest)
if(SUMEXP_CUDA)
  target_link_libraries(sumexp_tests PRIVATE CUDA::cudart_static)
endif()

# Tests with "cuda" in their name need a GPU. The others run once for each instruction set that the machine has.
add_test(NAME gpu COMMAND sumexp_tests --gtest_brief=1 --gtest_filter=*cuda*)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests..\\[  SKIPPED")
get_property(cpu_targets GLOBAL PROPERTY SUMEXP_CPU_TARGETS)
foreach(name IN LISTS cpu_targets)
  add_test(NAME cpu_${name} COMMAND sumexp_tests --gtest_brief=1 --gtest_filter=-*cuda*)
  set_tests_properties(cpu_${name} PROPERTIES ENVIRONMENT SUMEXP_CPU_TARGET=${name} SKIP_RETURN_CODE ${skip_code})
endforeach()
