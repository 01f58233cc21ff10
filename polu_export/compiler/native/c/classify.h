/* From a picture to its probabilities, by the contract that program.h states. */
int polu_preprocess(const unsigned char *rgb, int width, int height, size_t row_bytes, polu_input *input) {
    static const struct transform transform = TRANSFORM;
    size_t pixels = (size_t)transform.crop[DOWN] * transform.crop[ACROSS];
    if (variant < 0) return POLU_OLD_CPU;
    if (!pixels) return POLU_NO_PICTURES;
    if (!rgb || !input || width < 1 || height < 1 || row_bytes / 3 < (size_t)width) return POLU_BAD_ARGUMENT;
    uint8_t *crop = take_memory(3 * pixels);
    int code = crop ? resize(&transform, (struct picture){rgb, {height, width}, row_bytes}, crop) : POLU_NO_MEMORY;
    if (!code) encode(crop, pixels, POLU_INPUT_SIZE == pixels ? luma : NULL, sizeof *input == 1, input);
    give_back(crop);
    return code;
}

int polu_probabilities(const float *output, float *probabilities) {
    if (!output || !probabilities) return POLU_BAD_ARGUMENT;
    int softmax = TASK_CLASSES && VALUES_LOGITS;
    double top = output[0], total = 0;
    for (size_t i = 0; i < POLU_OUTPUT_SIZE; i++) {
        /* The logarithm of a probability of zero is an answer. */
        if (!(__builtin_isfinite(output[i]) || (VALUES_LOG_PROBABILITIES && output[i] < 0))) return POLU_NOT_FINITE;
        top = output[i] > top ? output[i] : top;
    }
    for (size_t i = 0; softmax && i < POLU_OUTPUT_SIZE; i++) total += __builtin_exp(output[i] - top);
    for (size_t i = 0; i < POLU_OUTPUT_SIZE; i++) {
        double x = output[i], chance;
        if (TASK_FEATURES || VALUES_PROBABILITIES) chance = x;
        else if (VALUES_LOG_PROBABILITIES) chance = __builtin_exp(x);
        else chance = softmax ? __builtin_exp(x - top) / total : 1 / (1 + __builtin_exp(-x));
        if (TASK_BINARY) *probabilities++ = 1 - chance;
        *probabilities++ = chance;
    }
    return POLU_OK;
}

int polu_classify(const unsigned char *rgb, int width, int height, size_t row_bytes,
                  float *probabilities, int threads) {
    struct { float output[POLU_OUTPUT_SIZE]; polu_input input[POLU_INPUT_SIZE]; } *room = take_memory(sizeof *room);
    int code = room ? polu_preprocess(rgb, width, height, row_bytes, room->input) : POLU_NO_MEMORY;
    if (!code) code = polu_run(room->input, room->output, 1, threads);
    if (!code) code = polu_probabilities(room->output, probabilities);
    give_back(room);
    return code;
}
