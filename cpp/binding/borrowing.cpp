// Arrays over memory that another library owns. MLX itself makes these only where it has Metal.
#include <nanobind/stl/vector.h>

#include <list>

#include "binding/buffers.h"
#include "binding/primitive.h"

namespace lattice::binding {
namespace {

// Any thread may drop the last array, and releasing the owner there would need the GIL.
struct Loan {
  std::shared_ptr<Data> data;  // With a second holder, MLX never lets a result overwrite it.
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
    if (loan.data.use_count() > 1) return false;
    owners.push_back(std::move(loan.owner));
    return true;
  });
}

// MLX's CPU buffers have a header, which foreign memory lacks. So the array gets an empty buffer of
// MLX's, and an offset that leads from it to the values.
mx::array borrow(uintptr_t address, const std::vector<int>& shape, mx::Dtype dtype,
                 nb::object owner) {
  Data anchor = mx::allocator::malloc(1);
  const auto offset = address - reinterpret_cast<uintptr_t>(address_of(anchor));
  mx::array array(mx::Shape(shape.begin(), shape.end()), dtype, nullptr, {});
  set_dense_data(array, std::move(anchor), static_cast<int64_t>(offset));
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
