// Finds which of the compiled instruction sets this CPU runs.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tightfit {

extern const Kernels kernels_avx512bf16, kernels_avx512vnni, kernels_avx512, kernels_avxvnni,
    kernels_avx2, kernels_i8mm, kernels_neon, kernels_portable;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C, and every one with VL has BW and DQ.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16")) found.push_back(&kernels_avx512bf16);
  if (vnni) found.push_back(&kernels_avx512vnni);
  if (avx512) found.push_back(&kernels_avx512);
  // Only recent compilers' `__builtin_cpu_supports` knows AVX-VNNI.
  unsigned eax, ebx, ecx, edx;
  if (avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI)
    found.push_back(&kernels_avxvnni);
  if (avx2) found.push_back(&kernels_avx2);
#elif defined(__aarch64__) && defined(__linux__)
  const bool dot_products = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (dot_products && getauxval(AT_HWCAP2) & HWCAP2_I8MM) found.push_back(&kernels_i8mm);
  if (dot_products) found.push_back(&kernels_neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&kernels_neon);
#endif
  found.push_back(&kernels_portable);
  return found;
}

}  // namespace tightfit
