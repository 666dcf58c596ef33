// Moves to another stack. swapcontext would do, but it makes a system call each time.
// This defines a symbol, so only executor.cpp may include it.
#pragma once

#include <algorithm>

// Pushes the registers that a call must keep, stores the stack pointer in `from`, and pops `to`'s.
extern "C" __attribute__((visibility("hidden"))) void cpu_executor_switch(void** from, void* to);

asm(R"(
  .pushsection .text
  .p2align 4
  .globl cpu_executor_switch
  .hidden cpu_executor_switch
  .type cpu_executor_switch, %function
cpu_executor_switch:
)"
#if defined(__x86_64__)
    R"(
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax; jmp *%rax  # The processor would mispredict every ret.
)"
#elif defined(__aarch64__)
    R"(
  sub sp, sp, 176
  stp x19, x20, [sp];      stp x21, x22, [sp, 16];  stp x23, x24, [sp, 32]
  stp x25, x26, [sp, 48];  stp x27, x28, [sp, 64];  stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96];    stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]
  stp d14, d15, [sp, 144]; str x30, [sp, 160]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp];      ldp x21, x22, [sp, 16];  ldp x23, x24, [sp, 32]
  ldp x25, x26, [sp, 48];  ldp x27, x28, [sp, 64];  ldp x29, x30, [sp, 80]
  ldp d8, d9, [sp, 96];    ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]
  ldp d14, d15, [sp, 144]; ldr x2, [sp, 160]
  add sp, sp, 176
  ret x2
)"
#else
#error "the CPU executor needs x86-64 or aarch64"
#endif
    R"(
  .size cpu_executor_switch, . - cpu_executor_switch
  .popsection
)");

namespace cpu_executor {

// The stack pointer that a switch takes to `entry`, which sees a null return address.
inline void* first_frame(char* top, void (*entry)()) {
#ifdef __x86_64__
  constexpr int kWords = 8;
#else
  constexpr int kWords = 22;
#endif
  void** const frame = reinterpret_cast<void**>(top) - kWords;
  std::fill_n(frame, kWords, nullptr);
  frame[kWords - 2] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace cpu_executor
