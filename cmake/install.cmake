# The programs, and the client library with what find_package(expertd) reads.
include(CMakePackageConfigHelpers)

install(TARGETS expertctl COMPONENT client)
if(EXPERTD_SERVER)
  install(TARGETS expertd expertd_bench COMPONENT server)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/expertd)
install(TARGETS expertd_shared_client EXPORT expertd
  LIBRARY COMPONENT client
  FILE_SET HEADERS COMPONENT client)
install(EXPORT expertd NAMESPACE expertd:: FILE expertdConfig.cmake
  DESTINATION ${package_folder} COMPONENT client)
write_basic_package_version_file(expertdConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/expertdConfigVersion.cmake
  DESTINATION ${package_folder} COMPONENT client)
