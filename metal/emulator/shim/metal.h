// Metal 3.1's standard library, as far as shaders need it, in C++ for OpenCL.
// It holds only what Metal has, and is stricter where that is simpler.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#include "../runtime/abi.h"
#include "types.h"
#include "math.h"
#include "simd.h"
#include "atomic.h"
#include "tensor_ops.h"

// On a Mac, MLX's utils.h comes first. It defines these names, which shaders must leave alone.
using namespace metal;
typedef half float16_t;
typedef bfloat bfloat16_t;
#define EMU_TAKEN(name) namespace name {}
EMU_TAKEN(Limits) EMU_TAKEN(WorkPerThread) EMU_TAKEN(ConditionalType) EMU_TAKEN(LoopedElemToLoc)
EMU_TAKEN(complex_t) EMU_TAKEN(complex32_t) EMU_TAKEN(complex64_t) EMU_TAKEN(is_complex_v)
EMU_TAKEN(is_lane_convertible_v) EMU_TAKEN(bfloat16_to_uint16) EMU_TAKEN(uint16_to_bfloat16)
EMU_TAKEN(elem_to_loc) EMU_TAKEN(elem_to_loc_1) EMU_TAKEN(elem_to_loc_2) EMU_TAKEN(elem_to_loc_3)
EMU_TAKEN(elem_to_loc_2_nd) EMU_TAKEN(elem_to_loc_3_nd) EMU_TAKEN(schedule_row_tile) EMU_TAKEN(mlx)
EMU_TAKEN(ceildiv) EMU_TAKEN(log1p) EMU_TAKEN(hypot) EMU_TAKEN(cast_to)
EMU_TAKEN(MAX_REDUCE_SPECIALIZED_DIMS) EMU_TAKEN(REDUCE_N_READS) EMU_TAKEN(REDUCE_N_WRITES)
EMU_TAKEN(SOFTMAX_N_READS) EMU_TAKEN(RMS_N_READS) EMU_TAKEN(RMS_LOOPED_LIMIT)
EMU_TAKEN(CROSS_ENTROPY_N_READS)

#define __METAL_VERSION__ 310
#define METAL_FUNC inline __attribute__((always_inline))
#define device __global
#define threadgroup __local
#define thread __private

// Keywords of OpenCL that are ordinary names in Metal.
#define global global_
#define local local_
#define generic generic_
#define pipe pipe_
#define read_only read_only_
#define write_only write_only_
#define read_write read_write_
