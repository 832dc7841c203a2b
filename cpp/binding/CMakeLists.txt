# The kernels as MLX primitives. MLX_ROOT is the folder of the mlx package. Its own CMake target is
# not used: that names frameworks inside Xcode.app, which most Macs lack.
if(NOT MLX_ROOT)
  # Asked at every configuration: each isolated build has its MLX in a new place.
  execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/find_mlx.py
                  OUTPUT_VARIABLE MLX_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE
                  COMMAND_ERROR_IS_FATAL ANY)
endif()
file(STRINGS ${MLX_ROOT}/include/mlx/version.h version REGEX "MLX_VERSION_[A-Z]+ [0-9]+$")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_native NB_STATIC NOSTRIP NB_DOMAIN mlx ${sources})
target_compile_definitions(_native PRIVATE LATTICE_MLX_VERSION="${version}")
target_include_directories(_native SYSTEM PRIVATE ${MLX_ROOT}/include)
target_link_libraries(_native PRIVATE lattice_kernels
                      ${MLX_ROOT}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX})

# MLX sits beside the installed package. Elsewhere, importing mlx.core has already loaded it.
if(APPLE)
  set(here @loader_path)
else()
  set(here $ORIGIN)
endif()
set_target_properties(_native PROPERTIES INSTALL_RPATH ${here}/../../../mlx/lib)
install(TARGETS _native LIBRARY DESTINATION mlx_lattice/backend/cpu)

# The kit, from which `mlx-lattice rebuild` makes this module again for another MLX.
set(kit mlx_lattice/backend/cpu/kit)
install(TARGETS lattice_kernels ARCHIVE DESTINATION ${kit})
install(DIRECTORY ./ DESTINATION ${kit}/binding FILES_MATCHING PATTERN "*.cpp" PATTERN "*.h")
install(DIRECTORY ../kernels DESTINATION ${kit} FILES_MATCHING PATTERN "*.h" PATTERN simd EXCLUDE)
install(DIRECTORY ${NB_DIR}/include ${NB_DIR}/src ${NB_DIR}/ext DESTINATION ${kit}/nanobind)
file(GLOB licence ${NB_DIR}/../nanobind-*.dist-info/licenses/LICENSE)
install(FILES ${licence} DESTINATION ${kit}/nanobind)
