// Switching between stacks: all that the runtime knows of the processor.
#pragma once

// Saves the running fiber's stack pointer in *from and resumes the fiber saved in `to`.
extern "C" void emu_switch(void** from, void* to);

namespace emu {

// A suspended fiber's stack starts with kFrameWords words, and it resumes at the address in
// kResumeWord. The others are the registers that a call preserves.
#if defined(__x86_64__)

// The last word stands for a return address, so that a new fiber is aligned as after a call.
constexpr int kFrameWords = 8, kResumeWord = 6;

asm(R"(
  .text
  .globl emu_switch
  .hidden emu_switch
emu_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

#elif defined(__aarch64__)

constexpr int kFrameWords = 20, kResumeWord = 11;

asm(R"(
  .text
  .p2align 2
  .globl emu_switch
  .hidden emu_switch
emu_switch:
  sub sp, sp, 160
  stp x19, x20, [sp, 0];  stp x21, x22, [sp, 16];  stp x23, x24, [sp, 32]
  stp x25, x26, [sp, 48]; stp x27, x28, [sp, 64];  stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96];   stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, 0];  ldp x21, x22, [sp, 16];  ldp x23, x24, [sp, 32]
  ldp x25, x26, [sp, 48]; ldp x27, x28, [sp, 64];  ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96];   ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  add sp, sp, 160
  ret
)");

#endif

// Lays out a stack so that switching to it enters `function`, which must not return.
static void* new_fiber(unsigned long stack_top, void (*function)()) {
  void** frame = reinterpret_cast<void**>(stack_top) - kFrameWords;
  frame[kResumeWord] = reinterpret_cast<void*>(function);
  return frame;
}

}  // namespace emu
