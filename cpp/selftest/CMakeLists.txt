# The kernels against plain loops, without Python or MLX, for sanitizers and other processors.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(kernel_selftest EXCLUDE_FROM_ALL ${sources})
target_link_libraries(kernel_selftest PRIVATE lattice_kernels)
