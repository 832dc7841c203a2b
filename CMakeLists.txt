cmake_minimum_required(VERSION 3.25)
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS that MLX supports")
project(mlx_lattice LANGUAGES CXX)

option(LATTICE_PYTHON "Build the Python extensions, and not only the MLX-free kernels" ON)
option(LATTICE_PORTABLE_ONLY "Leave out the AVX2, AVX-512 and NEON micro-kernels" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

add_subdirectory(cpp/kernels)
if(LATTICE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  add_subdirectory(cpp/binding)
endif()
add_subdirectory(cpp/entropy)
add_subdirectory(cpp/selftest)

install(DIRECTORY metal/ DESTINATION mlx_lattice/backend/metal/shaders
        FILES_MATCHING PATTERN "*.metal" PATTERN "*.h"
        PATTERN "emulator" EXCLUDE PATTERN "__pycache__" EXCLUDE)
