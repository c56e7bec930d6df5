# Highway and oneTBB: the installed ones, or else pinned releases.
include(FetchContent)

block(PROPAGATE hwy_FOUND TBB_FOUND)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(HWY_ENABLE_CONTRIB OFF)
  set(HWY_ENABLE_EXAMPLES OFF)
  set(HWY_ENABLE_INSTALL OFF)
  set(HWY_ENABLE_TESTS OFF)
  set(TBB_STRICT OFF)
  set(TBB_TEST OFF)
  set(TBBMALLOC_BUILD OFF)
  FetchContent_Declare(hwy SYSTEM
    GIT_REPOSITORY https://github.com/google/highway.git GIT_TAG 1.2.0 GIT_SHALLOW ON
    FIND_PACKAGE_ARGS CONFIG GLOBAL)
  FetchContent_Declare(TBB SYSTEM
    GIT_REPOSITORY https://github.com/uxlfoundation/oneTBB.git GIT_TAG v2022.0.0 GIT_SHALLOW ON
    FIND_PACKAGE_ARGS CONFIG GLOBAL)
  FetchContent_MakeAvailable(hwy TBB)
endblock()

if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
