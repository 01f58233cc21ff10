/* The interface of this package's native libraries. Link one of them.
 *
 * Input:  $input.
 * Output: $output.
 */
#ifndef POLU_MODEL_H
#define POLU_MODEL_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of one input and of one output, in elements. */
#define POLU_INPUT_SHAPE {$input_shape}
#define POLU_INPUT_SIZE $input_size
#define POLU_OUTPUT_SIZE $output_size

typedef $input_type polu_input;

enum { POLU_OK, POLU_BAD_ARGUMENT, POLU_OLD_CPU, POLU_NO_MEMORY };

/* Compute `batch` outputs from as many inputs, on up to `threads` threads (at least 1), and return
 * one of the codes above. Neither array needs any special alignment, and they must not overlap.
 * Many threads may call this at once, and so may a forked child. */
int polu_run(const polu_input *input, float *output, size_t batch, int threads);

/* What a code means. */
const char *polu_error(int code);

/* In UTF-8, or NULL if there is no such name. */
const char *polu_class_name(size_t index);

/* The instructions in use: "avx2", "avx512" or "neon"; or NULL on a CPU that is too old. */
const char *polu_instructions(void);

/* JSON whose "contract" is the same as the manifest's. */
const char *polu_description(void);

#ifdef __cplusplus
}
#endif
#endif
