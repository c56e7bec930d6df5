# Installs a shared library, so that a program that uses it needs neither CUDA nor our dependencies to build.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(sumexp_shared SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(sumexp_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,sumexp>)
target_link_options(sumexp_shared PRIVATE LINKER:--exclude-libs,libcudart_static.a)
target_compile_features(sumexp_shared PUBLIC cxx_std_20)
set_target_properties(sumexp_shared PROPERTIES
  OUTPUT_NAME sumexp
  EXPORT_NAME sumexp
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  INSTALL_RPATH $ORIGIN
  INSTALL_RPATH_USE_LINK_PATH ON)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/sumexp)
install(TARGETS sumexp_shared EXPORT sumexp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT sumexp NAMESPACE sumexp:: FILE sumexpConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(sumexpConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/sumexpConfigVersion.cmake DESTINATION ${package_folder})
