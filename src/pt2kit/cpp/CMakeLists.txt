# Builds and installs the shared library, for programs that CMake does not build.
cmake_minimum_required(VERSION 3.18)
project(pt2kit LANGUAGES CXX)

option(BUILD_SHARED_LIBS "Build a shared library" ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
include(pt2kitConfig.cmake)
install(TARGETS pt2kit)
install(DIRECTORY include/ TYPE INCLUDE)
