# The kernels. They need neither MLX nor Python.
find_package(Threads REQUIRED)

add_library(lattice_kernel_options INTERFACE)
target_compile_features(lattice_kernel_options INTERFACE cxx_std_20)
target_include_directories(lattice_kernel_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/..)
# Multiplies and adds fuse only where the source says so, whatever the compiler.
target_compile_options(lattice_kernel_options INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wno-psabi)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(lattice_kernels STATIC ${sources})
target_link_libraries(lattice_kernels PUBLIC lattice_kernel_options Threads::Threads)

function(add_instruction_set name)
  string(TOUPPER ${name} upper)
  add_library(lattice_${name} OBJECT simd/table.cpp)
  target_link_libraries(lattice_${name} PRIVATE lattice_kernel_options)
  target_compile_definitions(lattice_${name} PRIVATE LATTICE_ISA=${name} LATTICE_${upper})
  # The loops that matter are unrolled by hand; more would only slow the build.
  target_compile_options(lattice_${name} PRIVATE $<$<CONFIG:Release>:-O2> ${ARGN})
  target_sources(lattice_kernels PRIVATE $<TARGET_OBJECTS:lattice_${name}>)
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(LATTICE_PORTABLE_ONLY)
  target_compile_definitions(lattice_kernels PRIVATE LATTICE_PORTABLE_ONLY)
elseif(processor MATCHES "x86_64|AMD64")
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
elseif(processor MATCHES "arm64|aarch64")
  add_instruction_set(neon)
endif()
add_instruction_set(portable)
