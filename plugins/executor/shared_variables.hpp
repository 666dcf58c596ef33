// Finds the `__shared__` variables of this library, so that they can be poisoned. No macro can
// learn the address of what it declares, but the symbol table has it. A stripped library shows
// none.
#pragma once

#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#include "executor.hpp"

namespace cpu_executor {
namespace {

struct SharedVariable {
  ptrdiff_t offset;  // From threadIdx, which is in the same block of thread-local storage.
  size_t size;

  char* address() const {
    return reinterpret_cast<char*>(reinterpret_cast<intptr_t>(&threadIdx) + offset);
  }
};

// Empty if the file ends too soon.
template <class Item>
std::vector<Item> read_items(int file, size_t offset, size_t count) {
  std::vector<Item> items(count);
  const size_t size = count * sizeof(Item);
  if (pread(file, items.data(), size, off_t(offset)) != ssize_t(size)) items.clear();
  return items;
}

std::vector<SharedVariable> read_shared_variables(int file, const dl_phdr_info& library) {
  const auto header = read_items<Elf64_Ehdr>(file, 0, 1);
  if (header.empty()) return {};
  // The file may have been replaced since it was loaded.
  const size_t size = library.dlpi_phnum * sizeof(Elf64_Phdr);
  const auto segments = read_items<char>(file, header[0].e_phoff, size);
  if (segments.empty() || std::memcmp(segments.data(), library.dlpi_phdr, size) != 0) return {};

  std::vector<SharedVariable> found;
  ptrdiff_t anchor = -1;
  const auto sections = read_items<Elf64_Shdr>(file, header[0].e_shoff, header[0].e_shnum);
  for (const Elf64_Shdr& table : sections) {
    if (table.sh_type != SHT_SYMTAB) continue;
    const Elf64_Shdr& strings = sections[table.sh_link];
    const auto names = read_items<char>(file, strings.sh_offset, strings.sh_size);
    const size_t count = table.sh_size / sizeof(Elf64_Sym);
    for (const Elf64_Sym& symbol : read_items<Elf64_Sym>(file, table.sh_offset, count)) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_TLS || symbol.st_name >= names.size()) continue;
      const char* name = &names[symbol.st_name];
      if (std::strcmp(name, "threadIdx") == 0) anchor = ptrdiff_t(symbol.st_value);
      const bool is_guard = std::strncmp(name, "_ZGV", 4) == 0;
      if (is_guard || !std::strstr(name, "B12block_shared")) continue;
      found.push_back({ptrdiff_t(symbol.st_value), symbol.st_size});
    }
  }
  if (anchor < 0) return {};
  for (SharedVariable& one : found) one.offset -= anchor;
  return found;
}

// For dl_iterate_phdr: stops at the library that holds this very code.
int read_if_ours(dl_phdr_info* library, size_t, void* found) {
  const size_t code = reinterpret_cast<size_t>(&read_if_ours) - library->dlpi_addr;
  for (int at = 0; at < library->dlpi_phnum; ++at) {
    const Elf64_Phdr& segment = library->dlpi_phdr[at];
    if (segment.p_type != PT_LOAD || code - segment.p_vaddr >= segment.p_memsz) continue;
    const char* path = *library->dlpi_name ? library->dlpi_name : "/proc/self/exe";
    if (const int file = open(path, O_RDONLY | O_CLOEXEC); file >= 0) {
      *static_cast<std::vector<SharedVariable>*>(found) = read_shared_variables(file, *library);
      close(file);
    }
    return 1;
  }
  return 0;
}

const std::vector<SharedVariable>& shared_variables() {
  // Never freed: a launch may still be running when the process exits.
  static const auto* const variables = [] {
    auto* found = new std::vector<SharedVariable>;
    dl_iterate_phdr(read_if_ours, found);
    return found;
  }();
  return *variables;
}

}  // namespace
}  // namespace cpu_executor
