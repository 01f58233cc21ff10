/* Inputs on standard input, outputs on standard output: how an emulator runs a library. */
#include <stdio.h>

#include "model.h"

int main(void) {
    static polu_input input[POLU_INPUT_SIZE];
    static float output[POLU_OUTPUT_SIZE];
    while (fread(input, sizeof input, 1, stdin)) {
        if (polu_run(input, output, 1, 2)) return 1;
        fwrite(output, sizeof output, 1, stdout);
    }
    return 0;
}
