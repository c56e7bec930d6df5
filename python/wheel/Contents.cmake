# What a wheel holds besides the package: every library that the extension links, but for those that any Linux system
# has, and the licences of all that is carried or compiled in.
option(SUMEXP_REQUIRE_NOTICES "Fail if a library's licence is not found, as for a wheel that is handed to others" OFF)
find_program(SUMEXP_PATCHELF patchelf REQUIRED NO_CACHE)

# cuBLAS is loaded at its first use, from where its own wheel puts it.
set(folders "$ORIGIN/lib")
if(SUMEXP_CUDA AND CUDAToolkit_VERSION_MAJOR EQUAL 12)
  list(APPEND folders "$ORIGIN/../nvidia/cublas/lib")
elseif(SUMEXP_CUDA)
  list(APPEND folders "$ORIGIN/../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib")
endif()
set_target_properties(_core PROPERTIES INSTALL_RPATH "${folders}")
target_link_options(_core PRIVATE LINKER:--disable-new-dtags) # an RPATH, unlike a RUNPATH, comes before LD_LIBRARY_PATH
install(TARGETS _core DESTINATION sumexp COMPONENT python)

# A file of each library that is compiled in, and the folders of those that no package manager may know.
set(compiled_in ${nanobind_folder}/include/nanobind/nanobind.h ${nanobind_folder}/ext/robin_map/include/tsl/robin_map.h
                ${dlpack_folder}/include/dlpack/dlpack.h ${Python_NumPy_INCLUDE_DIRS}/numpy/ndarraytypes.h)
set(trees "")
foreach(name IN ITEMS hwy::hwy TBB::tbb)
  get_target_property(is_installed ${name} IMPORTED)
  if(is_installed)
    list(APPEND compiled_in $<TARGET_FILE:${name}>)
  else()
    string(REGEX REPLACE "::.*" "" project ${name})
    FetchContent_GetProperties(${project} SOURCE_DIR sources)
    list(APPEND compiled_in ${sources}/CMakeLists.txt)
    list(APPEND trees ${sources})
  endif()
endforeach()
if(SUMEXP_CUDA)
  find_file(cccl_header cuda/ptx PATHS ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES cccl NO_DEFAULT_PATH REQUIRED NO_CACHE)
  list(APPEND compiled_in $<TARGET_FILE:CUDA::cudart_static> ${cccl_header})
  list(APPEND trees ${CUDAToolkit_BIN_DIR}/..)
endif()
if(TARGET sumexp_sm90)
  list(APPEND compiled_in ${CUTLASS_INCLUDE_DIR}/cutlass/cutlass.h)
  list(APPEND trees ${CUTLASS_INCLUDE_DIR}/..)
endif()

string(CONFIGURE [[
  file(GET_RUNTIME_DEPENDENCIES MODULES "$<TARGET_FILE:_core>" RESOLVED_DEPENDENCIES_VAR libraries
       PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|gcc_s|stdc[+][+])[.]so")
  function(patch)
    execute_process(COMMAND "@SUMEXP_PATCHELF@" ${ARGV} COMMAND_ERROR_IS_FATAL ANY)
  endfunction()
  set(package "${CMAKE_INSTALL_PREFIX}/sumexp")
  file(MAKE_DIRECTORY "${package}/lib")
  set(binaries "${package}/$<TARGET_FILE_NAME:_core>")
  set(files "@compiled_in@")
  set(trees "@trees@")
  foreach(library IN LISTS libraries)
    # Under its usual name, the loader would hand our copy to whoever asks for their own later.
    # The name's start stays, since tools such as threadpoolctl know a library by it.
    get_filename_component(name "${library}" NAME)
    string(REPLACE ".so" "-sumexp.so" own_name ${name})
    file(COPY_FILE "${library}" "${package}/lib/${own_name}")
    file(CHMOD "${package}/lib/${own_name}" PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
    patch(--set-soname ${own_name} "${package}/lib/${own_name}")
    patch(--set-rpath "$ORIGIN" "${package}/lib/${own_name}")
    list(APPEND binaries "${package}/lib/${own_name}")
    list(APPEND renames --replace-needed ${name} ${own_name})
    string(FIND "${library}" "@PROJECT_BINARY_DIR@/" place)
    if(NOT place EQUAL 0) # else its sources are listed
      list(APPEND files "${library}")
    endif()
  endforeach()
  foreach(binary IN LISTS binaries)
    patch(${renames} "${binary}")
  endforeach()
  execute_process(
    COMMAND "@Python_EXECUTABLE@" "@CMAKE_CURRENT_LIST_DIR@/notices.py" "@SKBUILD_METADATA_DIR@/licenses/third-party"
            ${files} --trees ${trees}
    RESULT_VARIABLE is_incomplete)
  if(is_incomplete)
    message($<IF:$<BOOL:@SUMEXP_REQUIRE_NOTICES@>,FATAL_ERROR,WARNING> "This wheel lacks a licence of what it carries.")
  endif()
]] script @ONLY)
install(CODE "${script}" COMPONENT python)
