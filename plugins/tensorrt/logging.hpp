// TensorRT's methods may not throw, so failures go to its logger.
#pragma once

#include <NvInferRuntime.h>

#include <atomic>
#include <cstdio>
#include <exception>

namespace boxforge::tensorrt {

inline std::atomic<nvinfer1::ILoggerFinder*> logger_finder{nullptr};

// Returns 0, or logs what `action` threw and returns 1.
template <class Action>
int32_t logged(const char* op_name, Action action) noexcept {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    char message[512];
    std::snprintf(message, sizeof message, "%s: %s", op_name, error.what());
    nvinfer1::ILoggerFinder* finder = logger_finder;
    if (nvinfer1::ILogger* logger = finder ? finder->findLogger() : nullptr) {
      logger->log(nvinfer1::ILogger::Severity::kERROR, message);
    } else {
      std::fprintf(stderr, "%s\n", message);
    }
    return 1;
  }
}

}  // namespace boxforge::tensorrt
