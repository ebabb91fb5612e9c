#include "runtime/abi/redirect.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

#include "runtime/abi/paddle_symbols.h"

namespace paddle_ext {
namespace {

const link_map* LibPaddle() {
  Dl_info info;
  void* library = nullptr;
  const auto* any_function =
      reinterpret_cast<void*>(paddle::framework::RegisterOperatorWithMetaInfo);
  dladdr1(any_function, &info, &library, RTLD_DL_LINKMAP);
  return static_cast<const link_map*>(library);
}

Elf64_Xword DynamicEntry(const link_map& library, Elf64_Sxword tag) {
  for (const Elf64_Dyn* entry = library.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

// The loader may have turned the file's offset into an address already.
template <typename T>
T* At(const link_map& library, Elf64_Addr place) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): ELF holds addresses as integers
  return reinterpret_cast<T*>(place < library.l_addr ? library.l_addr + place : place);
}

}  // namespace

PaddleFunction::PaddleFunction(const char* mangled_name) {
  const link_map* library = LibPaddle();
  if (library == nullptr) return;
  const auto* imports = At<const Elf64_Rela>(*library, DynamicEntry(*library, DT_JMPREL));
  const auto* symbols = At<const Elf64_Sym>(*library, DynamicEntry(*library, DT_SYMTAB));
  const auto* names = At<const char>(*library, DynamicEntry(*library, DT_STRTAB));
  const size_t count = DynamicEntry(*library, DT_PLTRELSZ) / sizeof(Elf64_Rela);
  for (size_t i = 0; i < count; ++i) {
    const Elf64_Sym& symbol = symbols[ELF64_R_SYM(imports[i].r_info)];
    if (symbol.st_shndx != SHN_UNDEF && std::strcmp(names + symbol.st_name, mangled_name) == 0) {
      slot_ = At<void*>(*library, imports[i].r_offset);
      stock_ = At<void>(*library, symbol.st_value);
      return;
    }
  }
}

bool PaddleFunction::Write(void* address) const {
  if (slot_ == nullptr) return false;
  // The table is read-only in a build that binds every symbol at load.
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  char* const start = reinterpret_cast<char*>(slot_) - reinterpret_cast<uintptr_t>(slot_) % page;
  if (mprotect(start, page, PROT_READ | PROT_WRITE) != 0) return false;
  *slot_ = address;
  return true;
}

}  // namespace paddle_ext
