// Tells which instruction sets this CPU has. Python asks the baseline build, which runs anywhere.
#include "kernels.h"

#ifdef __x86_64__
// Every CPU with AVX2 and FMA also has F16C.
int32_t ad_cpu_has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
int32_t ad_cpu_has_avx512(void) {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}
int32_t ad_cpu_has_vnni(void) { return __builtin_cpu_supports("avx512vnni"); }
#else
int32_t ad_cpu_has_vnni(void) { return 0; }
int32_t ad_cpu_has_avx2(void) { return 0; }
int32_t ad_cpu_has_avx512(void) { return 0; }
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
// The bits are HWCAP_ASIMDDP and HWCAP2_I8MM, which old headers lack.
int32_t ad_cpu_has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
int32_t ad_cpu_has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
static int32_t has_feature(const char *name) {
  int32_t value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value;
}
int32_t ad_cpu_has_dotprod(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }
int32_t ad_cpu_has_i8mm(void) { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#else
int32_t ad_cpu_has_dotprod(void) { return 0; }
int32_t ad_cpu_has_i8mm(void) { return 0; }
#endif
