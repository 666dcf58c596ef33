# The product's CUDA source under the CPU executor: plain, and under sanitizers.
cmake_minimum_required(VERSION 3.18)
project(boxforge_tests LANGUAGES CXX)

option(BOXFORGE_GPU "Also build run_case_gpu and plugin_on_gpu, with nvcc" OFF)
option(BOXFORGE_PRODUCT "Also build run_case_library, on the product's own CPU library" OFF)
set(TENSORRT_INCLUDE_DIR "" CACHE PATH "Enables the plugin and its harness")
set(BOXFORGE_CORE core_plain CACHE STRING "Or, for run_case_gpu, another folder's libcore.a")

get_filename_component(plugins ../../plugins ABSOLUTE)
if(BOXFORGE_PRODUCT)
  add_subdirectory(${plugins} product)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Compiling takes longer than running, so only what runs often is optimised.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-g1;-Wall;-Wextra;-Wno-unknown-pragmas>")
include_directories(${plugins} ${plugins}/include)
file(GLOB core_sources CONFIGURE_DEPENDS ${plugins}/core/*.cpp)

set(plain_flags "")
set(address_flags -fsanitize=address,undefined -fno-sanitize-recover=all)
set(thread_flags -fsanitize=thread)

add_library(core_plain OBJECT ${core_sources})
add_library(core_thread ALIAS core_plain)
add_library(core_address OBJECT ${core_sources})
target_compile_options(core_address PRIVATE ${address_flags})
set_target_properties(core_plain core_address PROPERTIES UNITY_BUILD ON)
add_library(core STATIC)
target_link_libraries(core PRIVATE core_plain)

# The executor itself is not instrumented; it only tells the sanitizers what it does.
foreach(mode plain address thread)
  string(TOUPPER ${mode} upper)
  add_library(executor_${mode} STATIC ${plugins}/executor/executor.cpp)
  target_compile_definitions(executor_${mode} PRIVATE EXECUTOR_${upper})
  target_include_directories(executor_${mode} PUBLIC ${plugins}/executor)
  target_compile_options(executor_${mode} PRIVATE -O1 INTERFACE ${${mode}_flags})
  target_link_options(executor_${mode} INTERFACE ${${mode}_flags})
  add_library(main_${mode} OBJECT run_case.cpp)
  target_link_libraries(main_${mode} executor_${mode})
endforeach()

file(CONFIGURE OUTPUT kernels.cpp
  CONTENT "#include \"cuda/nms.cu\"\n#include \"cuda/rotated_iou.cu\"\n")
set(kernels ${CMAKE_BINARY_DIR}/kernels.cpp)

add_library(emulated SHARED ${kernels})
target_compile_options(emulated PRIVATE -O1)
target_link_libraries(emulated core_plain executor_plain)
add_library(geometry_probe SHARED geometry_probe.cpp)
target_compile_options(geometry_probe PRIVATE -O1)

# The environment can plant a fault in these: see planted_faults.hpp.
foreach(mode address thread)
  add_executable(run_case_${mode} ${kernels})
  target_compile_definitions(run_case_${mode} PRIVATE BF_INLINE=inline)
  target_compile_options(run_case_${mode} PRIVATE -include ${CMAKE_CURRENT_SOURCE_DIR}/planted_faults.hpp)
  target_link_libraries(run_case_${mode} main_${mode} core_${mode} executor_${mode})
endforeach()

# With 16 lanes, so that AVX-512's width is run on any machine.
add_executable(run_case_cpu ${plugins}/cpu/nms.cpp ${plugins}/cpu/rotated_iou.cpp)
# Forced inlining would make the instrumented code five times slower to compile.
target_compile_definitions(run_case_cpu PRIVATE PORTABLE_LANES=16 BF_INLINE=inline)
target_compile_options(run_case_cpu PRIVATE -Wno-psabi)
set_target_properties(run_case_cpu PROPERTIES UNITY_BUILD ON)
find_package(Threads REQUIRED)
target_link_libraries(run_case_cpu main_address core_address executor_address Threads::Threads)

if(BOXFORGE_PRODUCT)
  add_executable(run_case_library run_case.cpp)
  target_link_libraries(run_case_library boxforge_cpu executor_plain)
endif()

include(harness/harness.cmake)

if(BOXFORGE_GPU)
  enable_language(CUDA)
  add_executable(run_case_gpu run_case.cpp ${plugins}/cuda/nms.cu ${plugins}/cuda/rotated_iou.cu)
  set_source_files_properties(${plugins}/cuda/nms.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
  set_target_properties(run_case_gpu PROPERTIES CUDA_STANDARD 17)
  target_include_directories(run_case_gpu SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(run_case_gpu ${BOXFORGE_CORE})
  if(TENSORRT_INCLUDE_DIR)
    add_executable(plugin_on_gpu harness/on_gpu.cpp)
    set_source_files_properties(harness/on_gpu.cpp PROPERTIES LANGUAGE CUDA)
    set_target_properties(plugin_on_gpu PROPERTIES CUDA_STANDARD 17)
    target_include_directories(plugin_on_gpu PRIVATE .)
    target_include_directories(plugin_on_gpu SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR})
    target_link_libraries(plugin_on_gpu ${CMAKE_DL_LIBS})
  endif()
endif()
