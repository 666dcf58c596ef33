# The plugin with its kernels under the executor, and the programs that drive it.
if(TENSORRT_INCLUDE_DIR)
  add_library(plugin_kernels OBJECT ${kernels})
  target_link_libraries(plugin_kernels executor_address)
  target_compile_definitions(plugin_kernels PUBLIC BF_INLINE=inline)

  foreach(target emulated_plugin forgetful_plugin)
    add_library(${target} SHARED ${plugins}/tensorrt/library.cpp)
    target_link_libraries(${target} plugin_kernels core_address)
    target_link_options(${target} PRIVATE LINKER:-z,nodelete)  # As the product's is linked.
  endforeach()
  set_target_properties(emulated_plugin forgetful_plugin plugin_kernels PROPERTIES
    CXX_VISIBILITY_PRESET hidden)

  # A planted fault: this one does not serialise the field that $FORGOTTEN_FIELD names.
  set(source ${plugins}/tensorrt/plugin.hpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} original)
  set(right "fields_.push_back(plugin_field_of(field));")
  string(REPLACE "${right}" "if (std::string(field.name) != getenv(\"FORGOTTEN_FIELD\")) ${right}"
    faulty "${original}")
  if(faulty STREQUAL original)
    message(FATAL_ERROR "forgetful_plugin: the place for the fault is gone from ${source}")
  endif()
  file(CONFIGURE OUTPUT forgetful_source/tensorrt/plugin.hpp CONTENT "@faulty@" @ONLY)
  target_include_directories(forgetful_plugin BEFORE PRIVATE ${CMAKE_BINARY_DIR}/forgetful_source)

  add_executable(shape_arithmetic ${CMAKE_CURRENT_LIST_DIR}/arithmetic.cpp)
  target_include_directories(shape_arithmetic SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR} ${plugins}/executor)

  find_package(Threads REQUIRED)
  add_executable(plugin_harness ${CMAKE_CURRENT_LIST_DIR}/main.cpp)
  add_executable(plugin_host ${CMAKE_CURRENT_LIST_DIR}/host.cpp)
  foreach(target emulated_plugin forgetful_plugin plugin_harness plugin_host)
    target_include_directories(${target} SYSTEM PRIVATE ${TENSORRT_INCLUDE_DIR})
    target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
    target_link_libraries(${target} executor_address Threads::Threads ${CMAKE_DL_LIBS})
  endforeach()
  # TensorRT's objects hide their types. A source's options come after the sanitizers'.
  set_source_files_properties(
    ${plugins}/tensorrt/library.cpp ${CMAKE_CURRENT_LIST_DIR}/main.cpp
    ${CMAKE_CURRENT_LIST_DIR}/host.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=vptr)
endif()
