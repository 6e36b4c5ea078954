# find_package(pt2kit) gives the target pt2kit::pt2kit, which is compiled with your project.
# It is a static library, or a shared one under BUILD_SHARED_LIBS. It uses the libtorch of
# find_package(Torch) if that came first, and otherwise looks for one on CMAKE_PREFIX_PATH.
if(TARGET pt2kit::pt2kit)
  return()
endif()

enable_language(CXX)
if(TARGET torch)
  set(_pt2kit_torch torch ${TORCH_LIBRARIES})
else()
  # torch's own package needs the whole CUDA toolkit wherever libtorch was built for CUDA.
  find_path(PT2KIT_TORCH_PACKAGE TorchConfig.cmake PATH_SUFFIXES Torch share/cmake/Torch REQUIRED)
  get_filename_component(_pt2kit_home "${PT2KIT_TORCH_PACKAGE}" REALPATH)
  get_filename_component(_pt2kit_home "${_pt2kit_home}/../../.." ABSOLUTE)
  set(_pt2kit_torch pt2kit::libtorch)
  add_library(pt2kit::libtorch INTERFACE IMPORTED)
  target_include_directories(pt2kit::libtorch INTERFACE
    "${_pt2kit_home}/include" "${_pt2kit_home}/include/torch/csrc/api/include")
  foreach(_pt2kit_name torch torch_cpu c10)
    find_library(PT2KIT_LIBRARY_${_pt2kit_name} ${_pt2kit_name}
      PATHS "${_pt2kit_home}/lib" NO_DEFAULT_PATH REQUIRED)
    target_link_libraries(pt2kit::libtorch INTERFACE "${PT2KIT_LIBRARY_${_pt2kit_name}}")
  endforeach()
  # conda keeps the C++ library that they need there too.
  target_link_directories(pt2kit::libtorch INTERFACE "${_pt2kit_home}/lib")
  # Kernels register themselves when their library is loaded, and nothing refers to them.
  target_link_options(pt2kit::libtorch INTERFACE $<$<PLATFORM_ID:Linux>:LINKER:--no-as-needed>)
endif()

set(_pt2kit_sources archive builtins c_api checkpoints crc executor fast fused libraries
  linking narrow numbers plan pool safetensors session sha256 values zip)
list(TRANSFORM _pt2kit_sources REPLACE ".+" "${CMAKE_CURRENT_LIST_DIR}/src/\\0.cpp")
# The kernels are optimized in any kind of build, since they are of no use otherwise.
set(_pt2kit_kernels "${CMAKE_CURRENT_LIST_DIR}/src/kernels.cpp")
set_source_files_properties("${_pt2kit_kernels}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(NOT MSVC)
  set_source_files_properties("${_pt2kit_kernels}" PROPERTIES COMPILE_OPTIONS "-O2;-ffp-contract=fast")
endif()
add_library(pt2kit ${_pt2kit_sources} "${_pt2kit_kernels}")
add_library(pt2kit::pt2kit ALIAS pt2kit)
target_include_directories(pt2kit PUBLIC "${CMAKE_CURRENT_LIST_DIR}/include")
target_compile_features(pt2kit PUBLIC cxx_std_20)
target_link_libraries(pt2kit PUBLIC ${_pt2kit_torch})
# As one unit, torch's headers are compiled once.
set_target_properties(pt2kit PROPERTIES
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0
  POSITION_INDEPENDENT_CODE ON
  WINDOWS_EXPORT_ALL_SYMBOLS ON)
