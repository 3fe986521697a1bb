cmake_minimum_required(VERSION 3.22)
project(jaxdeform LANGUAGES CXX)

set(JAXDEFORM_GPU "auto" CACHE STRING "The GPU backend: auto, cuda, rocm or none")
set(JAXDEFORM_GPU_ARCHS "" CACHE STRING "Architectures, such as sm_90 or gfx942; empty for the usual and the local")
option(JAXDEFORM_CPU "Build the CPU backend" ON)
option(JAXDEFORM_WERROR "Treat warnings as errors" OFF)
option(JAXDEFORM_TESTS "Define the tests' own native targets" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(JAXDEFORM_WARNINGS -Wall -Wextra -Wno-psabi $<$<BOOL:${JAXDEFORM_WERROR}>:-Werror>)
include_directories(${PROJECT_SOURCE_DIR})

include(cpp/cmake/python.cmake)
include(cpp/cmake/cpu.cmake)
include(cpp/cmake/gpu.cmake)

if(JAXDEFORM_CPU)
  jaxdeform_add_cpu_kernels(cpu_kernels)
  jaxdeform_add_module(_cpu cpp/cpu_module.cc ${cpu_kernels})
endif()
jaxdeform_add_gpu_backend()

if(JAXDEFORM_TESTS)
  include(tests/native.cmake)
endif()
