// Metal 3.1's standard library, as far as shaders need it, in C++ for OpenCL.
// It holds only what Metal has, and is stricter where that is simpler.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#include "../runtime/abi.h"
#include "types.h"
#include "math.h"
#include "simd.h"
#include "atomic.h"

// On a Mac, MLX's utils.h comes first. It defines these names, which shaders must leave alone.
using namespace metal;
typedef half float16_t;
typedef bfloat bfloat16_t;
namespace Limits {}
namespace complex64_t {}
namespace LoopedElemToLoc {}
namespace ceildiv {}
namespace elem_to_loc {}
namespace log1p {}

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
