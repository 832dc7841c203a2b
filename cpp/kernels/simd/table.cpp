// Built once for each instruction set, with LATTICE_ISA naming it.
#include "kernels/simd/attention.h"
#include "kernels/simd/curves.h"
#include "kernels/simd/losses.h"
#include "kernels/simd/norms.h"
#include "kernels/simd/outer_products.h"
#include "kernels/simd/products.h"
#include "kernels/simd/reductions.h"
#include "kernels/simd/tiles.h"

#define LATTICE_QUOTE(name) #name
#define LATTICE_NAME_OF(name) LATTICE_QUOTE(name)

namespace lattice::LATTICE_ISA {

extern const MicroKernels kernels = {
    .name = LATTICE_NAME_OF(LATTICE_ISA),
    .load_tile = load_tile,
    .multiply = multiply,
    .multiply_narrow = multiply_narrow,
    .multiply_outer = multiply_outer,
    .multiply_narrow_outer = multiply_narrow_outer,
    .correlate_depthwise = correlate_depthwise,
    .finish = finish,
    .gather = gather,
    .gather_listed = gather_listed,
    .reduce = reduce,
    .affine = affine,
    .combine = combine,
    .sum_channels = sum_channels,
    .normalize_rows = normalize_rows,
    .normalize_rows_gradient = normalize_rows_gradient,
    .apply_curve = apply_curve,
    .cross_entropy = cross_entropy,
    .attend = attention::attend,
    .attend_gradient = attention::attend_gradient,
    .write_head = attention::write_head,
};

}  // namespace lattice::LATTICE_ISA
