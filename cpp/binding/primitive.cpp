#include "binding/primitive.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <mutex>
#include <set>
#include <stdexcept>

#include "binding/spares.h"
#include "mlx/backend/cpu/encoder.h"
#include "mlx/ops.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"

namespace lattice::binding {
namespace {

// Whether a result of this size waits for a buffer that earlier kernels free. Beside a GPU none
// does: uncommitted work could block the wait, and MLX's own cache of buffers is ample.
bool is_large(size_t bytes) {
  static const bool has_gpu = mx::is_available(mx::Device::gpu);
  return !has_gpu && bytes >= 1 << 20;
}

// MLX holds a GPU's work back until an evaluation on its stream ends, so this ends one on each of
// this thread's. Returns false where MLX refuses that, which is inside a gradient rule.
bool start_gpu_work() {
  static thread_local std::set<int> of_other_threads;
  for (const mx::Stream& stream : mx::get_streams()) {
    if (stream.device != mx::Device::gpu || of_other_threads.contains(stream.index)) continue;
    const mx::array nothing = mx::copy(mx::array(0), stream);
    if (nothing.is_tracer()) return false;
    try {
      mx::async_eval(nothing);
    } catch (const std::runtime_error& error) {
      if (!std::strstr(error.what(), "There is no Stream")) throw;
      of_other_threads.insert(stream.index);
    }
  }
  return true;
}

// A handle's bytes. A copy of them owns nothing, and is told apart by its address.
struct Handle {
  std::shared_ptr<const void>* holder;
  const Handle* self;
};

View view_of(const mx::array& array) {
  return {const_cast<char*>(array.data<char>()), array.dtype(), array.shape(), array.strides()};
}

void allocate_handle(mx::array& out) {
  auto holder = std::make_shared<std::shared_ptr<const void>>();
  mx::allocator::Buffer buffer = mx::allocator::allocator().malloc(sizeof(Handle));
  auto* handle = static_cast<Handle*>(buffer.raw_ptr());
  *handle = {holder.get(), handle};
  const auto release = [holder, handle](mx::allocator::Buffer owned) {
    *handle = {};
    mx::allocator::allocator().free(owned);
  };
  set_dense_data(out, {buffer, release});
}

// MLX's CPU buffers start 8 bytes into a cache line, where every vector would straddle two.
void allocate_aligned(mx::array& out) {
  const size_t bytes = out.nbytes() + kCacheLine;
  const bool is_spared = is_large(out.nbytes());
  Data data = is_spared ? take_buffer(bytes) : Data(mx::allocator::malloc(bytes));
  void* start = address_of(data);
  if (!start) throw std::bad_alloc();
  prefer_huge_pages(start, out.nbytes());
  set_dense_data(out, std::move(data), -reinterpret_cast<uintptr_t>(start) % kCacheLine);
  if (is_spared) keep_when_freed(out, bytes);
}

// One position of a mapped axis. A stack gives back its own part, since a handle cannot be copied.
mx::array item_of(const mx::array& mapped, int position, int axis) {
  const auto is = [](const mx::array& array, std::string_view name) {
    return array.has_primitive() && array.primitive().name() == name;
  };
  if (axis == 0 && mapped.ndim() == 2) {
    const int parts = mapped.inputs().size();
    const bool is_stack = is(mapped, "Concatenate") && parts == mapped.shape(0);
    const mx::array& part = is_stack ? mapped.inputs()[position] : mapped;
    if (is(part, "ExpandDims") && part.shape() == mx::Shape{1, mapped.shape(1)}) {
      return mx::reshape(part.inputs()[0], {mapped.shape(1)});
    }
  }
  return mx::take(mapped, position, axis);
}

struct Definition {
  const char* name;
  Machine machine;
  std::vector<int> positions;  // Of each operand among the primitive's inputs; -1 if absent.
  std::vector<Output> outputs;
  std::function<void(Call&)> kernel;
  Timing timing;
};

// No two are equivalent, as their kernels cannot be compared.
class Kernel : public mx::Primitive {
 public:
  Kernel(mx::Stream stream, std::shared_ptr<const Definition> definition)
      : mx::Primitive(stream), definition_(std::move(definition)) {}

  const char* name() const override { return definition_->name; }

  std::vector<mx::array> apply(const std::vector<mx::array>& inputs) {
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    for (const Output& output : definition_->outputs) {
      shapes.push_back(output.shape);
      dtypes.push_back(output.dtype);
    }
    const auto kernel = std::make_shared<Kernel>(stream(), definition_);
    std::vector<mx::array> outputs = mx::array::make_arrays(shapes, dtypes, kernel, inputs);
    for (const mx::array& out : outputs) {
      if (is_large(out.nbytes())) kernel->demands_.emplace_back(out.nbytes() + kCacheLine);
    }
    return outputs;
  }

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    // MLX allocates dozens of results ahead of the kernel that is running. Waiting for that kernel
    // lets a large result reuse what it frees.
    if (is_large(outputs[0].nbytes())) mx::synchronize(stream());
    const bool is_awaited = definition_->timing == Timing::awaited && start_gpu_work();

    auto call = std::make_shared<Call>();
    call->machine = definition_->machine;
    for (int position : definition_->positions) {
      call->inputs.push_back(position < 0 ? View{} : view_of(inputs[position]));
    }
    for (size_t index = 0; index < outputs.size(); ++index) {
      allocate(definition_->outputs[index], inputs, outputs[index]);
      call->outputs.push_back(view_of(outputs[index]));
    }
    std::call_once(has_run_, [&] { demands_.clear(); });
    // The stream keeps an exception, and mx.eval raises it.
    mx::cpu::get_command_encoder(stream()).dispatch(
        [definition = definition_, call, result = outputs[0].data_shared_ptr()] {
      definition->kernel(*call);
    });
    if (is_awaited) mx::synchronize(stream());
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::logic_error("The CPU kernels of mlx-lattice cannot run on a GPU stream.");
  }

  // Derivatives are defined in Python, around the kernels. MLX still asks for the tangents and the
  // batched form of a kernel inside such a definition, and for the gradients of integer results.
  std::vector<mx::array> jvp(const std::vector<mx::array>&, const std::vector<mx::array>&,
                             const std::vector<int>&) override {
    std::vector<mx::array> zeros;
    for (const Output& out : definition_->outputs) zeros.push_back(mx::zeros(out.shape, out.dtype));
    return zeros;
  }

  std::vector<mx::array> vjp(const std::vector<mx::array>& primals,
                             const std::vector<mx::array>& cotangents,
                             const std::vector<int>& wanted,
                             const std::vector<mx::array>& outputs) override {
    if (mx::issubdtype(outputs[0].dtype(), mx::floating)) {
      return mx::Primitive::vjp(primals, cotangents, wanted, outputs);
    }
    std::vector<mx::array> zeros;
    for (int index : wanted) zeros.push_back(mx::zeros_like(primals[index]));
    return zeros;
  }

  std::pair<std::vector<mx::array>, std::vector<int>> vmap(const std::vector<mx::array>& inputs,
                                                           const std::vector<int>& axes) override {
    int length = 0;
    for (size_t i = 0; i < inputs.size(); ++i)
      length = axes[i] < 0 ? length : inputs[i].shape(axes[i]);
    std::vector<std::vector<mx::array>> results(definition_->outputs.size());
    for (int position = 0; position < length; ++position) {
      std::vector<mx::array> one = inputs;
      for (size_t i = 0; i < inputs.size(); ++i) {
        if (axes[i] >= 0) one[i] = item_of(inputs[i], position, axes[i]);
      }
      const std::vector<mx::array> outputs = apply(one);
      for (size_t i = 0; i < outputs.size(); ++i) results[i].push_back(outputs[i]);
    }
    std::vector<mx::array> stacked;
    for (const auto& result : results) stacked.push_back(mx::stack(result));
    return {stacked, std::vector<int>(stacked.size(), 0)};
  }

 private:
  void allocate(const Output& output, const std::vector<mx::array>& inputs, mx::array& out) const {
    if (output.is_handle) return allocate_handle(out);
    for (int operand : output.may_overwrite) {
      const int position = definition_->positions[operand];
      if (position < 0) continue;
      const mx::array& input = inputs[position];
      if (input.is_donatable() && input.flags().row_contiguous && input.dtype() == out.dtype() &&
          input.shape() == out.shape() && input.buffer_size() <= out.nbytes() + 16384) {
        return out.copy_shared_buffer(input);
      }
    }
    allocate_aligned(out);
  }

  std::shared_ptr<const Definition> definition_;
  // Dropped at the first run, as a compiled function keeps its kernels, for any thread to run.
  std::list<Demand> demands_;
  std::once_flag has_run_;
};

template <typename T>
void copy_strided(const View& view, int axis, const char* from, char*& to) {
  const int64_t step = view.strides[axis] * static_cast<int64_t>(sizeof(T));
  const bool is_last = axis + 1 == static_cast<int>(view.shape.size());
  for (int64_t i = 0; i < view.shape[axis]; ++i) {
    if (!is_last) copy_strided<T>(view, axis + 1, from + i * step, to);
    else std::memcpy(to, from + i * step, sizeof(T)), to += sizeof(T);
  }
}

}  // namespace

View& Call::compact(View& view) {
  mx::Strides dense(view.shape.size());
  int64_t size = 1;
  bool is_dense = true;
  for (size_t axis = view.shape.size(); axis-- > 0; size *= view.shape[axis]) {
    dense[axis] = size;
    is_dense &= view.shape[axis] == 1 || view.strides[axis] == size;
  }
  if (is_dense) return view;
  char* const copy = copies_.emplace_back(size * view.dtype.size()).data();
  char* to = copy;
  switch (view.dtype.size()) {
    case 1:
      copy_strided<uint8_t>(view, 0, view.data, to);
      break;
    case 2:
      copy_strided<uint16_t>(view, 0, view.data, to);
      break;
    case 4:
      copy_strided<uint32_t>(view, 0, view.data, to);
      break;
    default:
      copy_strided<uint64_t>(view, 0, view.data, to);
  }
  view.data = copy;
  view.strides = dense;
  return view;
}

Matrix Call::matrix(int index) {
  View view = inputs[index];
  if (!view.data) return {};
  const int64_t rows = view.shape[0];
  const bool repeats_one_row = view.strides[0] == 0;
  if (repeats_one_row) view.shape[0] = 1;
  if (view.shape[1] > 1 && view.strides[1] != 1) compact(view);
  const int64_t stride = repeats_one_row ? 0 : view.strides[0] * view.dtype.size();
  return {view.data, rows, view.shape[1], stride, float_dtype(view.dtype)};
}

Matrix Call::output_matrix(int index) const {
  const View& view = outputs[index];
  return dense_matrix(view.data, view.shape[0], view.shape[1], float_dtype(view.dtype));
}

std::shared_ptr<const void>* Call::holder_in(const View& view) {
  Handle handle;
  std::memcpy(&handle, view.data, sizeof handle);
  if (reinterpret_cast<const char*>(handle.self) != view.data) {
    throw std::runtime_error(
        "A cached relation was copied, as mx.vmap over coordinates or points does on the CPU. "
        "Put the clouds in one batch instead.");
  }
  return handle.holder;
}

const void* Call::object_in(const View& view) {
  const void* object = holder_in(view)->get();
  if (!object) throw std::runtime_error("A relation that this result needs could not be built.");
  return object;
}

Output handle_output() { return {{static_cast<int>(sizeof(Handle))}, mx::uint8, {}, true}; }

std::vector<mx::array> launch(const char* name, const std::vector<Operand>& operands,
                              std::vector<Output> outputs, std::function<void(Call&)> kernel,
                              Timing timing) {
  std::vector<mx::array> inputs;
  std::vector<int> positions;
  for (const Operand& operand : operands) {
    positions.push_back(operand ? static_cast<int>(inputs.size()) : -1);
    if (operand) inputs.push_back(*operand);
  }
  auto definition = std::make_shared<const Definition>(
      Definition{name, Machine::from_environment(), std::move(positions), std::move(outputs),
                 std::move(kernel), timing});
  return Kernel(mx::default_stream(mx::Device::cpu), std::move(definition)).apply(inputs);
}

Dtype float_dtype(mx::Dtype dtype) {
  if (dtype == mx::float32) return Dtype::float32;
  if (dtype == mx::float16) return Dtype::float16;
  if (dtype == mx::bfloat16) return Dtype::bfloat16;
  throw std::invalid_argument("The CPU kernels take float32, float16 or bfloat16 values.");
}

std::vector<Registration::Define>& Registration::all() {
  static std::vector<Define> definitions;
  return definitions;
}

}  // namespace lattice::binding
