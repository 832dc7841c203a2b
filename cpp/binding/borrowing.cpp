// Arrays over memory that another library owns. MLX itself makes these only where it has Metal.
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <list>

#include "binding/primitive.h"

namespace lattice::binding {
namespace {

// Any thread may drop the last array, and releasing the owner there would need the GIL.
struct Loan {
  std::weak_ptr<mx::allocator::Data> data;
  nb::object owner;
};

// Guarded by the GIL. Never destroyed, as it would outlive Python.
std::list<Loan>& loans() {
  static auto* all = new std::list<Loan>;
  return *all;
}

void return_unused() {
  // Releasing an owner may give up the GIL, so that happens after the list has been walked.
  std::vector<nb::object> owners;
  loans().remove_if([&](Loan& loan) {
    if (!loan.data.expired()) return false;
    owners.push_back(std::move(loan.owner));
    return true;
  });
}

// MLX's CPU buffers have a header, which foreign memory lacks. So the array gets an empty buffer of
// MLX's, and an offset that leads from it to the values. It is never donated, as it has a deleter.
mx::array borrow(uintptr_t address, const std::vector<int>& shape, mx::Dtype dtype,
                 nb::object owner) {
  mx::allocator::Buffer anchor = mx::allocator::allocator().malloc(1);
  const auto offset = static_cast<int64_t>(address - reinterpret_cast<uintptr_t>(anchor.raw_ptr()));
  const auto release = [](mx::allocator::Buffer own) { mx::allocator::allocator().free(own); };
  mx::array array(mx::Shape(shape.begin(), shape.end()), dtype, nullptr, {});
  const auto long_axes = std::count_if(shape.begin(), shape.end(), [](int n) { return n > 1; });
  const mx::array::Flags flags{/*contiguous=*/true, /*row_contiguous=*/true, long_axes <= 1};
  array.set_data({anchor, release}, array.size(), array.strides(), flags, offset);
  array.set_status(mx::array::Status::available);
  loans().push_back({array.data_shared_ptr(), std::move(owner)});
  return array;
}

Registration registration([](nb::module_& module) {
  module.def("borrow", borrow);
  module.def("return_unused", return_unused);
});

}  // namespace
}  // namespace lattice::binding
