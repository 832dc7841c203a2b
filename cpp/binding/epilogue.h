// An epilogue as Python gives it, and as the kernels take it.
#pragma once

#include <cmath>
#include <string_view>
#include <tuple>

#include "binding/primitive.h"

namespace lattice::binding {

// The fields of backend.structures.Epilogue.
using EpilogueOperands = std::tuple<Operand, Operand, Operand, std::optional<std::string_view>,
                                    Operand, Operand, Operand, std::optional<float>>;

// A kernel with an epilogue has these inputs first.
enum EpilogueInput { kScale, kShift, kResidual, kCenter, kVariance, kBias, kEpilogueInputs };

inline std::vector<Operand> epilogue_inputs(const EpilogueOperands& epilogue,
                                            std::initializer_list<Operand> others) {
  const auto& [scale, shift, residual, name, center, variance, bias, eps] = epilogue;
  std::vector<Operand> inputs{scale, shift, residual, center, variance, bias};
  inputs.insert(inputs.end(), others);
  return inputs;
}

// What an epilogue has beside its arrays.
struct EpilogueSteps {
  explicit EpilogueSteps(const EpilogueOperands& epilogue)
      : eps(std::get<7>(epilogue).value_or(0)) {
    if (const auto& name = std::get<3>(epilogue)) {
      activation = *name == "relu" ? Activation::relu : Activation::silu;
    }
  }

  Activation activation = Activation::none;
  float eps;
};

// The five vectors, folded into (value - center) * scale + shift. An absent one is empty.
class FoldedEpilogue {
 public:
  FoldedEpilogue(Call& call, EpilogueSteps steps)
      : call_(call),
        activation_(steps.activation),
        center_(floats(kCenter)),
        scale_(floats(kScale)),
        shift_(floats(kShift)) {
    fold(center_, 0, floats(kBias), [](float center, float bias) { return center - bias; });
    fold(scale_, 1, floats(kVariance),
         [&](float scale, float variance) { return scale / std::sqrt(variance + steps.eps); });
  }

  // For a kernel that subtracts no center.
  void move_center_into_shift() {
    if (center_.empty()) return;
    fold(center_, 0, scale_, [](float center, float scale) { return center * scale; });
    fold(shift_, 0, center_, [](float shift, float center) { return shift - center; });
    center_.clear();
  }

  const float* center() const { return data_of(center_); }
  const float* scale() const { return data_of(scale_); }
  const float* shift() const { return data_of(shift_); }

  Destination destination() const {
    return {call_.output_matrix(0), {scale(), shift(), call_.matrix(kResidual), activation_}};
  }

 private:
  using Floats = std::vector<float>;

  static const float* data_of(const Floats& vector) {
    return vector.empty() ? nullptr : vector.data();
  }

  template <typename Combine>
  static void fold(Floats& into, float if_absent, const Floats& other, const Combine& combine) {
    if (into.empty()) into.assign(other.size(), if_absent);
    for (size_t i = 0; i < other.size(); ++i) into[i] = combine(into[i], other[i]);
  }

  template <typename T>
  Floats widened(int index) const {
    const T* values = call_.input<T>(index);
    return Floats(values, values + call_.inputs[index].shape[0]);
  }

  Floats floats(int index) const {
    if (!call_.inputs[index].data) return {};
    switch (float_dtype(call_.inputs[index].dtype)) {
      case Dtype::float16:
        return widened<mx::float16_t>(index);
      case Dtype::bfloat16:
        return widened<mx::bfloat16_t>(index);
      default:
        return widened<float>(index);
    }
  }

  Call& call_;
  Activation activation_;
  Floats center_, scale_, shift_;
};

}  // namespace lattice::binding
