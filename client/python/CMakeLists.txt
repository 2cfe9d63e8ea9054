find_package(Python 3.11 REQUIRED
  COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(expertd_python NB_DOMAIN expertd NB_SUPPRESS_WARNINGS STABLE_ABI
  conversions.cc interpreter.cc module.cc)
target_link_libraries(expertd_python PRIVATE expertd_base expertd_client absl::synchronization)

nanobind_add_module(_checkpoint NB_DOMAIN expertd NB_SUPPRESS_WARNINGS STABLE_ABI checkpoint.cc)
target_link_libraries(_checkpoint PRIVATE expertd_checkpoint)

# A Python process has often loaded an older libstdc++ than this compiler's, so each module has a
# hidden copy of what it uses.
foreach(module expertd_python _checkpoint)
  target_link_options(${module} PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)
endforeach()
add_dependencies(expertd_python _checkpoint)
install(TARGETS expertd_python _checkpoint DESTINATION expertd COMPONENT python EXCLUDE_FROM_ALL)

# With links to the sources beside the module, PYTHONPATH=build/python imports the package.
set(package ${PROJECT_BINARY_DIR}/python/expertd)
set_target_properties(expertd_python PROPERTIES
  OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
set_target_properties(_checkpoint PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
set(source_package ${CMAKE_CURRENT_SOURCE_DIR}/expertd)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${source_package} expertd/*.py)
foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${source_package}/${source} ${package}/${source} SYMBOLIC)
endforeach()
