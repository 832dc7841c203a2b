// A launch as a node of MLX's lazy graph. It is MLX's own CustomKernel in all but its evaluation, so
// every transform treats it as it would on a Mac. _node.py is the other half.
#include <stdexcept>

#include "mlx/allocator.h"
#include "mlx/fast_primitives.h"
#include "mlx/stream.h"

namespace mx = mlx::core;

// MLX exports nothing of this class, and its virtual table goes with this function.
void mx::fast::CustomKernel::eval_gpu(const std::vector<array>&, std::vector<array>&) {
  throw std::logic_error("An emulated launch cannot run on a GPU stream.");
}

namespace {

// Mirrored in _node.py.
struct View {
  const char* data;
  const mx::ShapeElem* shape;
  const int64_t* strides;
  int ndim, element_bytes;
};

// Returns null, or the message of a fault.
using Run = const char* (*)(const char* launch, const View* views, int n_inputs, int n_outputs);

View view_of(const mx::array& array) {
  return {array.data<char>(), array.shape().data(), array.strides().data(), int(array.ndim()),
          int(array.itemsize())};
}

class Node : public mx::fast::CustomKernel {
 public:
  using CustomKernel::CustomKernel;

  // Python is called from the evaluating thread, which may hold its lock, and never from the
  // stream's thread, which could then wait for ever.
  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    mx::synchronize(stream());
    std::vector<View> views;
    for (const mx::array& input : inputs) views.push_back(view_of(input));
    for (mx::array& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      views.push_back(view_of(output));
    }
    const char* fault = run(launch.c_str(), views.data(), inputs.size(), outputs.size());
    if (fault) throw std::runtime_error(fault);
  }

  Run run;
  std::string launch;
};

// A nanobind instance begins with Python's two words, and then the offset of its C++ object.
mx::array& array_in(char* object) {
  const int32_t offset = *reinterpret_cast<int32_t*>(object + 2 * sizeof(void*));
  return *reinterpret_cast<mx::array*>(object + offset);
}

}  // namespace

// `traced` is an output of the real node. `objects` are the inputs, and then arrays to overwrite.
extern "C" [[gnu::visibility("default")]] void emu_make_node(
    char* traced, char** objects, int n_inputs, const char* launch, Run run) {
  const mx::array& original = array_in(traced);
  const auto node = std::apply(
      [](auto... state) {
        return std::make_shared<Node>(mx::default_stream(mx::Device::cpu), state...);
      },
      static_cast<const mx::fast::CustomKernel&>(original.primitive()).state());
  node->run = run;
  node->launch = launch;
  std::vector<mx::array> inputs;
  for (int index = 0; index < n_inputs; ++index) inputs.push_back(array_in(*objects++));
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (const mx::array& output : original.outputs()) {
    shapes.push_back(output.shape());
    dtypes.push_back(output.dtype());
  }
  for (const mx::array& output : mx::array::make_arrays(shapes, dtypes, node, inputs)) {
    array_in(*objects++) = output;
  }
}
