// Runs each case through the C interface in device memory, and prints the outputs' bytes.
// It is linked with the executor or with the real CUDA runtime.
#include <cstdlib>

#include "device_memory.hpp"

namespace {

void check_op(int status) { require(status == 0, bf_last_error()); }

// To compute-sanitizer's initcheck, poisoned memory would count as written.
DeviceMemory blank(const Bytes& poison) {
  return std::getenv("RUN_CASE_UNPOISONED") ? allocate(poison.size()) : upload(poison);
}

void run() {
  Case test;
  std::vector<DeviceMemory> owned;
  for (size_t index = 0; index < test.inputs.size(); ++index) {
    test.inputs[index].data = owned.emplace_back(upload(test.input_bytes[index])).get();
  }
  for (size_t index = 0; index < test.outputs.size(); ++index) {
    test.outputs[index].data = owned.emplace_back(blank(test.output_bytes[index])).get();
  }

  bf_op* created = nullptr;
  check_op(bf_op_create(test.op_name, test.fields.data(), test.fields.size(), &created));
  const std::unique_ptr<bf_op, void (*)(bf_op*)> op(created, bf_op_destroy);
  size_t size = 0;
  check_op(bf_op_workspace_size(op.get(), test.inputs.data(), test.inputs.size(), &size));
  if (const char* planted = std::getenv("WORKSPACE_SIZE")) size = std::stoull(planted);
  const DeviceMemory workspace = blank(Bytes(size, 0x5a));
  check_op(bf_op_run(op.get(), test.inputs.data(), test.inputs.size(), test.outputs.data(),
                     test.outputs.size(), workspace.get(), nullptr));

  for (size_t index = 0; index < test.outputs.size(); ++index) {
    print(download(test.outputs[index].data, test.output_bytes[index].size()));
  }
  std::fflush(stdout);
}

}  // namespace

int main() {
  return run_main([] {
    do {
      run();
    } while (input_has_more());
  });
}
