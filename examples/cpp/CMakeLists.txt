cmake_minimum_required(VERSION 3.18)
project(examples LANGUAGES C CXX)

find_package(pt2kit REQUIRED)

add_executable(train train.cpp)
add_executable(generate generate.cpp)
add_executable(run run.c)
add_executable(train_c train.c)
foreach(example train generate run train_c)
  target_link_libraries(${example} PRIVATE pt2kit::pt2kit)
endforeach()
