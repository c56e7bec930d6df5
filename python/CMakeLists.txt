find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)

# nanobind and the DLPack header come from Python packages: see the build requirements in pyproject.toml.
function(find_python_package name folder)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('${name}').submodule_search_locations)"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${folder} ${found} PARENT_SCOPE)
endfunction()
find_python_package(nanobind nanobind_folder)
find_python_package(tvm_ffi dlpack_folder)
find_package(nanobind 3 CONFIG REQUIRED PATHS ${nanobind_folder}/cmake NO_DEFAULT_PATH)

file(GLOB sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_core PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_include_directories(_core SYSTEM PRIVATE ${dlpack_folder}/include)
target_compile_definitions(_core PRIVATE SUMEXP_VERSION="${PROJECT_VERSION}" SUMEXP_HAS_CUDA=$<BOOL:${SUMEXP_CUDA}>)
# Nothing names the definitions, which enter the table as they load.
target_link_libraries(_core PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,sumexp> Python::NumPy)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  include(wheel/Contents.cmake)
else()
  # A development build completes the package where it lies, for PYTHONPATH=python.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/sumexp)
endif()
