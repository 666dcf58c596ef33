# Sets TENSORRT_INCLUDE_DIR. CMake itself looks in /usr/include/<architecture>, as JetPack needs.
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TENSORRT_ROOT} ENV TENSORRT_ROOT
  PATH_SUFFIXES include include/${CMAKE_LIBRARY_ARCHITECTURE})
if(NOT EXISTS "${TENSORRT_INCLUDE_DIR}/NvInferVersion.h")
  message(FATAL_ERROR "TensorRT's headers were not found: install libnvinfer-headers-dev, "
    "or point TENSORRT_ROOT at a TensorRT release")
endif()

file(READ "${TENSORRT_INCLUDE_DIR}/NvInferVersion.h" definitions)
foreach(part MAJOR MINOR)
  set(tensorrt_${part} 0)
  if(definitions MATCHES "#define[ \t]+(NV_TENSORRT_${part}|TRT_${part}_ENTERPRISE)[ \t]+([0-9]+)")
    set(tensorrt_${part} ${CMAKE_MATCH_2})
  endif()
endforeach()
if("${tensorrt_MAJOR}.${tensorrt_MINOR}" VERSION_LESS 10.3)
  set(folder "${TENSORRT_INCLUDE_DIR}")
  unset(TENSORRT_INCLUDE_DIR CACHE)  # So that the next run looks again.
  message(FATAL_ERROR "The plugin needs TensorRT 10.3 or newer (JetPack 6.1), and the headers in "
    "${folder} are ${tensorrt_MAJOR}.${tensorrt_MINOR}")
endif()
