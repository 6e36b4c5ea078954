cmake_minimum_required(VERSION 3.18)
project(first_answer LANGUAGES CXX)

find_package(pt2kit REQUIRED)
add_executable(first_answer first_answer.cpp)
target_link_libraries(first_answer PRIVATE pt2kit::pt2kit)
