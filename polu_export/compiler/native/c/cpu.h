/* What the CPU can do, under the names in the table of targets. */
#if defined(__x86_64__)
#include <cpuid.h>

/* The CPU is asked directly: compilers' own tests know only Intel's and AMD's. The system must
 * also save the registers in `states`. */
static int has(unsigned leaf, int in_ecx, int bit, unsigned states) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return 0;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & states) != states || !__get_cpuid_count(leaf, 0, &a, &b, &c, &d)) return 0;
    return (in_ecx ? c : b) >> bit & 1;
}

enum { YMM = 0x06, ZMM = 0xe6 };
#define HAS_fma has(1, 1, 12, YMM)
#define HAS_avx2 has(7, 0, 5, YMM)
#define HAS_bmi2 has(7, 0, 8, YMM)
#define HAS_avx512f has(7, 0, 16, ZMM)
#define HAS_avx512dq has(7, 0, 17, ZMM)
#define HAS_avx512cd has(7, 0, 28, ZMM)
#define HAS_avx512bw has(7, 0, 30, ZMM)
#define HAS_avx512vl has(7, 0, 31, ZMM)
#define HAS_avx512vnni has(7, 1, 11, ZMM)

/* For a function that runs only once a variant has been chosen. */
#define VECTORISED __attribute__((target("avx2")))
#define spin() __builtin_ia32_pause()
#else
#define VECTORISED
#define spin()
#endif

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define HAS_asimddp (getauxval(AT_HWCAP) >> 20 & 1)
#elif defined(__APPLE__)
#define HAS_asimddp 1
#endif
