# `make test-cpp` drives this. Building engines and running them are separate tests, so that the
# second can run on a machine without a builder; see main.cpp.
cmake_minimum_required(VERSION 3.25)
project(mdtrt_tests C CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)

get_filename_component(checkout "${CMAKE_SOURCE_DIR}/../.." ABSOLUTE)
set(MDTRT_LIBRARY "${checkout}/target/release/libmdtrt.so" CACHE FILEPATH "The library to test")
set(SANITIZE "" CACHE STRING "A value for -fsanitize, such as address")
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -g)
  add_link_options(-fsanitize=${SANITIZE})
endif()

list(APPEND CMAKE_MODULE_PATH "${checkout}/cmake")
find_package(TensorRT REQUIRED)
find_package(Threads REQUIRED)
include(ProvideGTest)
add_compile_options(-Wall -Wextra -Werror -Wno-missing-field-initializers
                    -Wno-deprecated-declarations)

function(add_layout age headers)
  add_library(${age}_layout OBJECT layouts.cpp)
  target_compile_definitions(${age}_layout PRIVATE FIND_CREATOR=find_${age}_creator
                             V2_PLUGIN=${age}_v2_plugin)
  target_include_directories(${age}_layout SYSTEM PRIVATE "${TensorRT_HEADER_SETS}"
                             "${TensorRT_HEADER_SETS}/${headers}")
endfunction()
add_layout(old TRT-RTX-1.4)
add_layout(new TRT-Enterprise-11.4)

add_library(real_network OBJECT real_network.cpp)
set_target_properties(real_network PROPERTIES CXX_STANDARD 17)
target_include_directories(real_network PRIVATE "${checkout}/shim/include")
target_include_directories(real_network SYSTEM PRIVATE "${TensorRT_HEADER_SETS}"
                           "${TensorRT_HEADER_SETS}/TRT-Enterprise-11.4")

add_executable(mdtrt_tests main.cpp cases.cpp device.cpp engine.cpp onnx.cpp rank.cpp summer.cpp
               tensorrt.cpp header_as_c.c build_test.cpp capi_test.cpp contexts_test.cpp
               failures_test.cpp network_test.cpp run_test.cpp)
set_source_files_properties(header_as_c.c PROPERTIES COMPILE_OPTIONS -pedantic)
target_include_directories(mdtrt_tests PRIVATE "${checkout}/shim/include")
target_include_directories(mdtrt_tests SYSTEM PRIVATE ${TensorRT_INCLUDE_DIRS})
target_link_libraries(mdtrt_tests old_layout new_layout GTest::gtest Threads::Threads
                      "${MDTRT_LIBRARY}" ${CMAKE_DL_LIBS})
# Relative, so that the checkout can be copied elsewhere.
get_filename_component(library_folder "${MDTRT_LIBRARY}" DIRECTORY)
file(RELATIVE_PATH library_folder "${CMAKE_BINARY_DIR}" "${library_folder}")
set_target_properties(mdtrt_tests PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                      INSTALL_RPATH "$ORIGIN/${library_folder}")

enable_testing()
function(add_step name filter tensorrt fixture)
  add_test(NAME ${name} COMMAND mdtrt_tests --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ${fixture} engines ENVIRONMENT
    "MDTRT_TEST_ENGINES=${CMAKE_BINARY_DIR}/engines;MDTRT_TEST_TENSORRT=${tensorrt};\
MDTRT_TEST_PARSER=${TensorRT_PARSER};ASAN_OPTIONS=protect_shadow_gap=0")
endfunction()
add_step(build Build.* "${TensorRT_LIBRARY}" FIXTURES_SETUP)
add_step(run -Build.* "${TensorRT_LIBRARY}" FIXTURES_REQUIRED)
file(GLOB runtimes "${checkout}/build/lean*/tensorrt_lean_libs/libnvinfer_lean.so.*")
foreach(runtime ${runtimes})
  string(REGEX MATCH "lean[0-9]+\\.[0-9]+" name "${runtime}")
  add_step(run_${name} Host.*:Contexts.*:Failures.* "${runtime}" FIXTURES_REQUIRED)
endforeach()
