// Running an MLX-free kernel as a lazy MLX primitive.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/machine.h"
#include "kernels/memory.h"
#include "mlx/array.h"

namespace lattice::binding {

namespace mx = mlx::core;
namespace nb = nanobind;

using Operand = std::optional<mx::array>;

// An operand or result while its kernel runs. `data` is null if it is absent.
struct View {
  char* data = nullptr;
  mx::Dtype dtype = mx::float32;
  mx::Shape shape;
  mx::Strides strides;
};

// What a kernel sees. Inputs are numbered as they were given, absent ones included. A view that is
// not laid out as asked is copied first.
class Call {
 public:
  Machine machine;
  std::vector<View> inputs;
  std::vector<View> outputs;

  // Row-major and without gaps, or null.
  template <typename T>
  const T* input(int index) {
    return reinterpret_cast<const T*>(compact(inputs[index]).data);
  }
  template <typename T>
  T* output(int index) const {
    return reinterpret_cast<T*>(outputs[index].data);
  }

  Matrix matrix(int index);
  Matrix output_matrix(int index) const;

  // The C++ object that an earlier kernel left in a handle.
  template <typename T>
  const T& object(int index) const {
    return *static_cast<const T*>(object_in(inputs[index]));
  }
  template <typename T>
  void set_object(int index, T object) const {
    *holder_in(outputs[index]) = std::make_shared<T>(std::move(object));
  }

 private:
  View& compact(View& view);
  static std::shared_ptr<const void>* holder_in(const View& handle);
  static const void* object_in(const View& handle);

  std::vector<Buffer<char>> copies_;
};

struct Output {
  mx::Shape shape;
  mx::Dtype dtype;
  // Inputs whose memory it may take if nothing else needs them. The kernel must read each of their
  // elements only before it writes that element. A gradient's kernel has none: MLX holds the
  // operands of a custom function until it has been evaluated.
  std::vector<int> may_overwrite = {};
  bool is_handle = false;
};

// An array that owns a C++ object, for results whose size depends on the data.
Output handle_output();

// Whether evaluation waits for a kernel before it queues more, and so stops at its exception.
// Otherwise each stream that reads the result raises it again, and a GPU's only in some later call.
enum class Timing { queued, awaited };

// The lazy results of `kernel`, which runs later on the CPU stream. It must hold no arrays of its
// own.
std::vector<mx::array> launch(const char* name, const std::vector<Operand>& inputs,
                              std::vector<Output> outputs, std::function<void(Call&)> kernel,
                              Timing timing = Timing::queued);

Dtype float_dtype(mx::Dtype dtype);

// Each source file adds its functions to the module with one static Registration.
struct Registration {
  using Define = void (*)(nb::module_&);
  explicit Registration(Define define) { all().push_back(define); }
  static std::vector<Define>& all();
};

}  // namespace lattice::binding
