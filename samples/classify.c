/* Classifies a binary PPM picture of the network's size with a native library.
 *
 *   cc classify.c -I model_export model_export/model.native.so -Wl,-rpath,model_export -o classify
 *   ./classify picture.ppm
 */
#include <stdio.h>

#include "model.native.h"

int main(int argc, char **argv) {
    static polu_input input[POLU_INPUT_SIZE];
    static float logits[POLU_OUTPUT_SIZE];
    const int shape[] = POLU_INPUT_SHAPE, pixels = shape[1] * shape[2];

    int width, height;
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file || fscanf(file, "P6 %d %d 255%*c", &width, &height) != 2 || height != shape[1] ||
        width != shape[2]) {
        fprintf(stderr, "pass a binary PPM file of %dx%d pixels\n", shape[2], shape[1]);
        return 2;
    }
    for (int i = 0; i < POLU_INPUT_SIZE; i++) /* The file has channels last, the input first. */
        input[i % 3 * pixels + i / 3] = fgetc(file) / 255.0f;

    int code = polu_run(input, logits, 1, 2);
    if (code != POLU_OK) {
        fprintf(stderr, "%s\n", polu_error(code));
        return 1;
    }
    size_t best = 0;
    for (size_t i = 1; i < POLU_OUTPUT_SIZE; i++)
        if (logits[i] > logits[best]) best = i;
    printf("%zu %s\n", best, polu_class_name(best) ? polu_class_name(best) : "");
    return 0;
}
