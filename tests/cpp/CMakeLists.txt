# The examples and the tests' driver, with every source held to the compiler's warnings.
cmake_minimum_required(VERSION 3.18)
project(tests LANGUAGES C CXX)

add_compile_options(-Wall -Wextra -Werror)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
set(BUILD_SHARED_LIBS ON)
find_package(pt2kit REQUIRED)
add_subdirectory(../../examples/cpp examples)

add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE pt2kit::pt2kit)

add_library(others OBJECT ${pt2kit_DIR}/src/python.cpp ${pt2kit_DIR}/src/python/direct.cpp
  ../../fuzz/plan.cpp)
target_include_directories(others PRIVATE ${pt2kit_DIR}/src)
target_link_libraries(others PRIVATE pt2kit::pt2kit)
set_target_properties(others PROPERTIES UNITY_BUILD ON)
