/* Threads and memory on Windows. It links no start-up code, which Zig takes a minute to build. */
#include <stddef.h>
#include <stdint.h>

#define POLU_API __declspec(dllexport)
#define WIN32_LEAN_AND_MEAN
#define NOUSER /* It has an INPUT of its own. */
#include <malloc.h>
#include <windows.h>

int _fltused; /* Objects that use floats refer to this. */

/* A stack grows only page by page. So a function whose frame has %rax bytes first calls this. */
__asm__(".globl __chkstk, ___chkstk_ms\n"
        "__chkstk: ___chkstk_ms:\n"
        "   push %r10; push %r11\n"
        "   mov %rsp, %r10; mov %rsp, %r11; sub %rax, %r11\n"
        "1: sub $4096, %r10; cmp %r11, %r10; cmovb %r11, %r10\n"
        "   test %eax, (%r10)\n"
        "   cmp %r11, %r10; ja 1b\n"
        "   pop %r11; pop %r10; ret");

static void load(void), serve(int member);
POLU_API void polu_end(void);

/* Each of our threads holds the library, so none is running when it is unloaded. */
BOOL DllMainCRTStartup(HINSTANCE library, DWORD reason, void *process_ends) {
    if (reason == DLL_PROCESS_ATTACH) load();
    if (reason == DLL_PROCESS_DETACH && !process_ends) polu_end();
    return TRUE;
}

static int is_asked_for(const char *variant) {
    char asked[16] = "";
    GetEnvironmentVariableA("POLU_NATIVE_CPU", asked, sizeof asked);
    return !strcmp(asked, variant);
}

static void *take_memory(size_t size) { return _aligned_malloc(size, 64); }
static void give_back(void *memory) { _aligned_free(memory); }
#define take_pages take_memory
#define move_weights(weights, size) NULL

static int this_process(void) { return 1; }
static void give_way(void) { SwitchToThread(); }
static int usable_cores(void) { return GetActiveProcessorCount(ALL_PROCESSOR_GROUPS); }

static long long nanoseconds(void) {
    LARGE_INTEGER ticks, each_second;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&each_second);
    return 1e9 * ticks.QuadPart / each_second.QuadPart;
}

typedef HANDLE thread;
static HMODULE own_library;

static DWORD thread_main(void *member) {
    serve((intptr_t)member);
    FreeLibraryAndExitThread(own_library, 0);
}

static int start_thread(thread *started, intptr_t member, size_t stack) {
    if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, (void *)&own_library, &own_library))
        return 0;
    *started = CreateThread(NULL, stack, thread_main, (void *)member, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (!*started) FreeLibrary(own_library);
    return *started != NULL;
}

static void join_thread(thread started) { WaitForSingleObject(started, INFINITE), CloseHandle(started); }

/* Where idle threads sleep. */
static SRWLOCK bed;
static CONDITION_VARIABLE bell;
static void make_bed(void) { InitializeSRWLock(&bed), InitializeConditionVariable(&bell); }
static void lock_bed(void) { AcquireSRWLockExclusive(&bed); }
static void unlock_bed(void) { ReleaseSRWLockExclusive(&bed); }
static void wait_for_bell(void) { SleepConditionVariableSRW(&bell, &bed, INFINITE, 0); }
static void ring_bell(void) { WakeAllConditionVariable(&bell); }
