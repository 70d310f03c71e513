# `make install` runs this as a script, with PREFIX set. DESTDIR is honoured.
include(CMakePackageConfigHelpers)
get_filename_component(checkout "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
set(built "${checkout}/target/release")

execute_process(COMMAND "${built}/mdtrt" --version OUTPUT_VARIABLE banner COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${banner}")
set(version_file "${checkout}/build/mdtrtConfigVersion.cmake")
write_basic_package_version_file("${version_file}" VERSION ${version}
                                 COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)

file(INSTALL "${built}/mdtrt" DESTINATION "${PREFIX}/bin" TYPE PROGRAM)
file(INSTALL "${built}/libmdtrt.so" DESTINATION "${PREFIX}/lib" TYPE PROGRAM)
file(INSTALL "${checkout}/shim/include/mdtrt.h" "${checkout}/shim/include/mdtrt_network.h"
     DESTINATION "${PREFIX}/include")
file(INSTALL "${checkout}/cmake/mdtrtConfig.cmake" "${version_file}"
     DESTINATION "${PREFIX}/lib/cmake/mdtrt")
