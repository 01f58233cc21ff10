/* Inputs on standard input, outputs on standard output: how an emulator runs a library. */
#include "model.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <process.h>
#define read _read
#define write _write
#else
#include <unistd.h>
#endif

static int run(void) {
    static polu_input input[POLU_INPUT_SIZE];
    static float output[POLU_OUTPUT_SIZE];
    while (read(0, input, sizeof input) == sizeof input) /* Both are files, so each comes whole. */
        if (polu_run(input, output, 1, 2) || write(1, output, sizeof output) != sizeof output) return 1;
    return 0;
}

#ifdef _WIN32
void mainCRTStartup(void) { _setmode(0, _O_BINARY), _setmode(1, _O_BINARY), _exit(run()); }
#else
int main(void) { return run(); }
#endif
