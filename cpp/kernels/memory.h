// Uninitialised, aligned working memory.
#pragma once

#include <memory>
#include <new>

#include "kernels/types.h"

namespace lattice {

// Ask for huge pages under a large buffer. They are several times quicker to touch for the first
// time, and to read in scattered order.
void prefer_huge_pages(void* data, size_t bytes);

template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t count) { reserve(count); }

  // Room for `count` items. Growing loses the contents.
  T* reserve(size_t count) {
    if (count > capacity_ || !storage_) {
      storage_.reset(new char[count * sizeof(T) + kCacheLine]);
      capacity_ = count;
      data_ =
          reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(storage_.get()), kCacheLine));
      prefer_huge_pages(data_, count * sizeof(T));
    }
    return data_;
  }

  T* data() const { return data_; }
  T& operator[](size_t index) const { return data_[index]; }
  size_t capacity() const { return capacity_; }

 private:
  std::unique_ptr<char[]> storage_;
  T* data_ = nullptr;
  size_t capacity_ = 0;
};

// Borrows a buffer that its thread keeps between calls, to spare it the page faults, and lets go
// of it if it has grown too large to keep.
template <typename T>
class Scratch {
 public:
  Scratch(Buffer<T>& kept, size_t count) : kept_(kept), data_(kept.reserve(count)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (kept_.capacity() * sizeof(T) > kLargestKept) kept_ = {};
  }

  T* data() const { return data_; }
  T& operator[](size_t index) const { return data_[index]; }

 private:
  static constexpr size_t kLargestKept = 12 << 20;
  Buffer<T>& kept_;
  T* data_;
};

// The calling thread's large buffer, for one user at a time.
Buffer<char>& thread_workspace();

}  // namespace lattice
