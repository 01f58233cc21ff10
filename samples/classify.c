/* Classifies a JPEG file with a native library. It needs libjpeg-turbo, and takes colours as sRGB.
 *
 *   cc classify.c -I model_export -L model_export -l:model.native.so -ljpeg -Wl,-rpath,'$ORIGIN/model_export' -o classify
 *   ./classify photo.jpg
 *
 * It then runs from any folder, as long as model_export lies beside it.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

#include "model.native.h"

static void fail(const char *reason) {
    fprintf(stderr, "%s\n", reason);
    exit(1);
}

static size_t number(const unsigned char *at, int bytes, int big_endian) {
    size_t value = 0;
    for (int i = 0; i < bytes; i++) value = value << 8 | at[big_endian ? i : bytes - 1 - i];
    return value;
}

/* A camera stores pixels as its sensor lay, and notes in Exif how to turn them: from 1 to 8. */
static int orientation(jpeg_saved_marker_ptr marker) {
    for (; marker; marker = marker->next) {
        if (marker->data_length < 14 || memcmp(marker->data, "Exif\0\0", 6)) continue;
        const unsigned char *tiff = marker->data + 6;
        int big = *tiff == 'M';
        size_t size = marker->data_length - 6, table = number(tiff + 4, 4, big);
        size_t count = table <= size - 2 ? number(tiff + table, 2, big) : 0;
        for (size_t at = table + 2; count-- && at + 12 <= size; at += 12)
            if (number(tiff + at, 2, big) == 0x112) return number(tiff + at + 8, 2, big);
    }
    return 1;
}

static unsigned char *read_upright(FILE *file, int *width, int *height) {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jpeg.err = jpeg_std_error(&errors); /* An error is printed, and ends the program. */
    jpeg_create_decompress(&jpeg);
    jpeg_stdio_src(&jpeg, file);
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg, TRUE);
    jpeg.out_color_space = JCS_RGB;
    jpeg_start_decompress(&jpeg);

    int turn = orientation(jpeg.marker_list), swaps = turn >= 5 && turn <= 8;
    int from_right = turn == 2 || turn == 3 || turn == 7 || turn == 8;
    int from_below = turn == 3 || turn == 4 || turn == 6 || turn == 7;
    size_t columns = jpeg.output_width, rows = jpeg.output_height;
    unsigned char *rgb = malloc(3 * columns * rows), *line = malloc(3 * columns);
    if (!rgb || !line) fail("out of memory");
    for (size_t row = 0; row < rows; row++) {
        jpeg_read_scanlines(&jpeg, &line, 1);
        for (size_t column = 0; column < columns; column++) {
            size_t x = from_right ? columns - 1 - column : column, y = from_below ? rows - 1 - row : row;
            memcpy(rgb + 3 * (swaps ? x * rows + y : y * columns + x), line + 3 * column, 3);
        }
    }
    if (errors.num_warnings) fail("the picture is damaged");
    *width = swaps ? rows : columns, *height = swaps ? columns : rows;
    jpeg_destroy_decompress(&jpeg);
    free(line);
    return rgb;
}

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file) fail("pass the path of a JPEG file");
    int width, height;
    unsigned char *rgb = read_upright(file, &width, &height);

    static float probabilities[POLU_CLASS_COUNT];
    int code = polu_classify(rgb, width, height, 3 * (size_t)width, probabilities, 2);
    if (code != POLU_OK) fail(polu_error(code));
    size_t best = 0;
    for (size_t i = 1; i < POLU_CLASS_COUNT; i++)
        if (probabilities[i] > probabilities[best]) best = i;
    const char *name = polu_class_name(best);
    printf("%zu %s %.4f\n", best, name ? name : "-", probabilities[best]);
    free(rgb);
    return 0;
}
