# The CPU kernels as a program, for where Python cannot follow: another processor, or TSan.
cmake_minimum_required(VERSION 3.22)
project(driver LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(JAXDEFORM_WARNINGS -Wall -Wextra -Wno-psabi -Werror)
set(root ${PROJECT_SOURCE_DIR}/../..)
include_directories(${root})
include(${root}/cpp/cmake/cpu.cmake)

jaxdeform_add_cpu_kernels(kernels)
add_executable(driver driver.cc ${root}/cpp/call.cc ${root}/cpp/ops.cc ${kernels})
target_compile_options(driver PRIVATE ${JAXDEFORM_WARNINGS})
target_link_libraries(driver PRIVATE pthread)
