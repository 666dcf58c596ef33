// Comes before the kernels, so that one build can show any of several faults. $MISSING_BARRIER or
// $DIVERGENT_BARRIER names a barrier as FILE:LINE, which all threads or the first thread then skip.
#pragma once

#include <cuda_runtime.h>

#include <cstdlib>
#include <string>

class PlantedPlace {
 public:
  explicit PlantedPlace(const char* variable) {
    const char* given = std::getenv(variable);
    const std::string place = given ? given : ":0";
    file_ = "/" + place.substr(0, place.find(':'));
    line_ = std::stoi(place.substr(place.find(':') + 1));
  }

  bool is(const char* path, int line) const {
    return line == line_ && file_ == std::strrchr(path, '/');
  }

 private:
  std::string file_;
  int line_;
};

inline const PlantedPlace missing_barrier("MISSING_BARRIER");
inline const PlantedPlace divergent_barrier("DIVERGENT_BARRIER");

inline bool skips_barrier(const char* path, int line) {
  return missing_barrier.is(path, line) || (divergent_barrier.is(path, line) && threadIdx.x == 0);
}

#define __syncthreads() (skips_barrier(__FILE__, __LINE__) ? void() : __syncthreads())
#define __syncwarp() (skips_barrier(__FILE__, __LINE__) ? void() : __syncwarp())
