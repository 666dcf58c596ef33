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

std::vector<SharedVariable> read_shared_variables(int file, const dl_phdr_info& library,
                                                  ptrdiff_t anchor) {
  const auto header = read_items<Elf64_Ehdr>(file, 0, 1);
  if (header.empty()) return {};
  // The file may have been replaced since it was loaded.
  const size_t size = library.dlpi_phnum * sizeof(Elf64_Phdr);
  const auto segments = read_items<char>(file, header[0].e_phoff, size);
  if (segments.empty() || std::memcmp(segments.data(), library.dlpi_phdr, size) != 0) return {};

  std::vector<SharedVariable> found;
  const auto sections = read_items<Elf64_Shdr>(file, header[0].e_shoff, header[0].e_shnum);
  for (const Elf64_Shdr& table : sections) {
    if (table.sh_type != SHT_SYMTAB) continue;
    const Elf64_Shdr& strings = sections[table.sh_link];
    const auto names = read_items<char>(file, strings.sh_offset, strings.sh_size);
    const size_t count = table.sh_size / sizeof(Elf64_Sym);
    for (const Elf64_Sym& symbol : read_items<Elf64_Sym>(file, table.sh_offset, count)) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_TLS || symbol.st_name >= names.size()) continue;
      const char* name = &names[symbol.st_name];
      const bool is_guard = std::strncmp(name, "_ZGV", 4) == 0;
      if (is_guard || !std::strstr(name, "B12block_shared")) continue;
      found.push_back({ptrdiff_t(symbol.st_value) - anchor, symbol.st_size});
    }
  }
  return found;
}

const std::vector<SharedVariable>& shared_variables() {
  // Never freed: a launch may still be running when the process exits.
  static const auto* const variables = [] {
    struct Search {
      char* anchor;
      std::vector<SharedVariable>* found;
    } search{reinterpret_cast<char*>(&threadIdx), new std::vector<SharedVariable>};
    const auto look_in = [](dl_phdr_info* library, size_t, void* state) {
      const Search& search = *static_cast<Search*>(state);
      const size_t anchor = size_t(search.anchor) - size_t(library->dlpi_tls_data);
      for (int at = 0; at < library->dlpi_phnum; ++at) {
        const Elf64_Phdr& segment = library->dlpi_phdr[at];
        if (segment.p_type != PT_TLS || anchor >= segment.p_memsz) continue;
        const char* path = *library->dlpi_name ? library->dlpi_name : "/proc/self/exe";
        if (const int file = open(path, O_RDONLY | O_CLOEXEC); file >= 0) {
          *search.found = read_shared_variables(file, *library, ptrdiff_t(anchor));
          close(file);
        }
        return 1;
      }
      return 0;
    };
    dl_iterate_phdr(look_in, &search);
    return search.found;
  }();
  return *variables;
}

}  // namespace
}  // namespace cpu_executor
