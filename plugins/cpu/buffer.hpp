#pragma once

#include <cstddef>
#include <memory>

namespace boxforge {

template <class Element>
using Buffer = std::unique_ptr<Element[]>;

// Unlike a vector, it does not spend a pass on zeros.
template <class Element>
Buffer<Element> uninitialised(size_t count) {
  return Buffer<Element>(new Element[count]);
}

}  // namespace boxforge
