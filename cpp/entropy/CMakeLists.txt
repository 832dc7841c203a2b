# The entropy coders. They need neither MLX nor, for the self-test, Python.
add_library(lattice_entropy STATIC cdf.cpp range.cpp rans.cpp stream.cpp)
target_compile_features(lattice_entropy PUBLIC cxx_std_17)
# Streams must decode on every machine, so no multiply and add may be fused into one rounding.
target_compile_options(lattice_entropy PRIVATE -ffp-contract=off -fno-fast-math)
set_target_properties(lattice_entropy PROPERTIES POSITION_INDEPENDENT_CODE ON
                                                 CXX_VISIBILITY_PRESET hidden)

add_executable(entropy_selftest EXCLUDE_FROM_ALL selftest.cpp)
target_link_libraries(entropy_selftest PRIVATE lattice_entropy)

if(COMMAND nanobind_add_module)
  nanobind_add_module(_entropy NB_STATIC bindings.cpp)
  target_link_libraries(_entropy PRIVATE lattice_entropy)
  install(TARGETS _entropy LIBRARY DESTINATION mlx_lattice/backend)
endif()
