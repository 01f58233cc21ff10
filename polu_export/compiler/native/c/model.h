/* The interface of this package's native libraries. Link one of them.
 *
 * Input:  $input.
 * Output: $output.
 *
 * To use several packages in one file, define POLU_NAME before you include each one's header:
 *
 *   #define POLU_NAME cats
 *   #include "cats/model.native.h"
 *   ...
 *   cats()->classify(rgb, width, height, row_bytes, probabilities, 1);
 */
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef POLU_MODEL_H
#define POLU_MODEL_H

#ifndef POLU_API
#define POLU_API
#endif

enum {
    POLU_OK, POLU_BAD_ARGUMENT, POLU_OLD_CPU, POLU_NO_MEMORY,
    POLU_NO_PICTURES, POLU_THIN_PICTURE, POLU_NOT_FINITE
};

/* One package's own form of the sizes and functions below. */
struct polu_model {
    size_t input_size, output_size, class_count;
    int (*classify)(const unsigned char *rgb, int width, int height, size_t row_bytes,
                    float *probabilities, int threads);
    int (*run)(const void *input, float *output, size_t batch, int threads);
    const char *(*class_name)(size_t index);
    const char *(*error)(int code);
};
#endif

POLU_API const struct polu_model *polu_model_$package(void);

#if defined(POLU_NAME)
static inline const struct polu_model *POLU_NAME(void) { return polu_model_$package(); }
#undef POLU_NAME

#elif !defined(POLU_PACKAGE_$package)
#define POLU_PACKAGE_$package
#ifdef POLU_INPUT_SIZE
#error "Another package's header is included already: define POLU_NAME before each."
#endif

/* Of one input, of one output and of one picture's probabilities, in elements. */
#define POLU_INPUT_SHAPE {$input_shape}
#define POLU_INPUT_SIZE $input_size
#define POLU_OUTPUT_SIZE $output_size
#define POLU_CLASS_COUNT $class_count

typedef $input_type polu_input;

/* A function that returns an int returns one of the codes above. No array needs any special
 * alignment, and none may overlap another. Many threads may call at once, and so may a forked
 * child. */

/* Each class's probability for an upright sRGB picture of any size, which has three bytes for each
 * pixel and `row_bytes` from one row to the next. A network without classes gives its output. This
 * is the next three functions in turn. */
POLU_API int polu_classify(const unsigned char *rgb, int width, int height, size_t row_bytes,
                           float *probabilities, int threads);

/* Resize and crop such a picture to one input. */
POLU_API int polu_preprocess(const unsigned char *rgb, int width, int height, size_t row_bytes,
                             polu_input *input);

/* Compute `batch` outputs from as many inputs, on up to `threads` threads (at least 1). */
POLU_API int polu_run(const polu_input *input, float *output, size_t batch, int threads);

/* The probabilities that one output stands for. */
POLU_API int polu_probabilities(const float *output, float *probabilities);

/* What a code means. */
POLU_API const char *polu_error(int code);

/* In UTF-8, or NULL if there is no such name. */
POLU_API const char *polu_class_name(size_t index);

/* The instructions in use: "avx2", "avx512", "neon" or "neon-dot"; or NULL on too old a CPU. */
POLU_API const char *polu_instructions(void);

/* JSON whose "contract" is the same as the manifest's. */
POLU_API const char *polu_description(void);
#endif

#ifdef __cplusplus
}
#endif
