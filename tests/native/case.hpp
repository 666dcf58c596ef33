// One call of an op, read from standard input as tests/support/cases.py writes it.
#pragma once

#include <cstdio>
#include <deque>
#include <stdexcept>
#include <string>
#include <vector>

#include "boxforge/boxforge.h"

using Bytes = std::vector<char>;

inline void require(bool holds, const std::string& problem) {
  if (!holds) throw std::runtime_error(problem);
}

inline void print(const Bytes& bytes) {
  if (!bytes.empty()) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
}

inline bool input_has_more() { return std::ungetc(std::getchar(), stdin) != EOF; }

// Each tensor has an allocation of exactly its size, so that AddressSanitizer guards both ends.
class Case {
 public:
  Case() {
    op_name = text();
    fields.resize(number());
    for (bf_field& field : fields) {
      field.name = text();
      field.type = bf_type(number());
      field.length = int32_t(number());
      field.data = blobs_.emplace_back(bytes()).data();
    }
    read_tensors(inputs, input_bytes);
    read_tensors(outputs, output_bytes);
  }

  const char* op_name;
  std::vector<bf_field> fields;
  std::vector<bf_tensor> inputs, outputs;
  std::deque<Bytes> input_bytes, output_bytes;

 private:
  static void read(void* to, size_t size) {
    require(size == 0 || std::fread(to, 1, size, stdin) == size, "the case is cut short");
  }

  static int64_t number() {
    int64_t value;
    read(&value, sizeof value);
    return value;
  }

  static Bytes bytes() {
    Bytes result(number());
    read(result.data(), result.size());
    return result;
  }

  const char* text() { return blobs_.emplace_back(bytes()).data(); }

  static void read_tensors(std::vector<bf_tensor>& tensors, std::deque<Bytes>& contents) {
    tensors.resize(number());
    for (bf_tensor& tensor : tensors) {
      tensor.type = bf_type(number());
      tensor.layout = bf_layout(number());
      tensor.rank = int32_t(number());
      for (int axis = 0; axis < tensor.rank; ++axis) tensor.dims[axis] = number();
      tensor.data = contents.emplace_back(bytes()).data();
    }
  }

  std::deque<Bytes> blobs_;
};

template <class Body>
int run_main(Body body) {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
