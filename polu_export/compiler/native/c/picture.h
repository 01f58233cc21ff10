/* A picture as an input: `Transform.read` and `Contract.from_pixels`, to the byte. */
enum filter { nearest, bilinear, bicubic, lanczos, box, hamming };
enum { DOWN, ACROSS, FRACTION_BITS = 22 }; /* Pillow's weights have so many. */

struct transform {
    int crop[2], resize[2], stretch;
    enum filter interpolation;
    int round_down, antialias;
    int64_t most_pixels;
};

struct picture { const uint8_t *rgb; int size[2]; size_t row_bytes; };

/* Along one axis, each output of the crop is a weighted sum of a run of pixels. */
struct run { int first, length; };
union weight { int32_t whole; float real; };
struct taps { int count, longest; struct run *runs; union weight *weights; };

typedef int32_t sums __attribute__((vector_size(16)));
typedef uint8_t bytes __attribute__((vector_size(4)));

static int within(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

static const double PI = 3.14159265358979323846;
static double sinc(double x) { return x ? __builtin_sin(PI * x) / (PI * x) : 1; }

/* How many pixels a filter reaches to either side, and its weight at a distance. */
static double reach(const struct transform *t) {
    const double reaches[] = {0, 1, 2, t->antialias ? 3 : 4, 0.5, 1};
    return reaches[t->interpolation];
}

static double weight_at(const struct transform *t, double x) {
    double d = x < 0 ? -x : x, a = t->antialias ? -0.5 : -0.75;
    if (t->interpolation == box) return -0.5 < x && x <= 0.5;
    if (d >= reach(t)) return 0;
    if (t->interpolation == bilinear) return 1 - d;
    if (t->interpolation == lanczos) return sinc(d) * sinc(d / reach(t));
    if (t->interpolation == hamming) return d ? sinc(d) * (0.54f + 0.46f * __builtin_cos(PI * d)) : 1;
    return d < 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : (((d - 5) * d + 8) * d - 4) * a;
}

/* For an axis that is resized from `before` to `after` pixels. False if there is no memory. */
static int make_taps(struct taps *taps, const struct transform *t, int axis, int before, int after) {
    int count = t->crop[axis], margin = after - count, copies = before == after || !reach(t);
    int skipped = margin / 2 + (!t->round_down && margin % 4 == 3);
    double step = t->antialias ? (double)before / after : 1 / ((double)after / before);
    double widening = t->antialias && step > 1 ? step : 1, radius = reach(t) * widening;
    int longest = copies ? 1 : (int)(2 * radius) + 2 * t->antialias;
    struct run *runs = take_memory(count * (sizeof *runs + (size_t)longest * sizeof(union weight)));
    if (!runs) return 0;
    *taps = (struct taps){count, longest, runs, (union weight *)(runs + count)};

    double walked = step / 2; /* Pillow finds the nearest pixel by adding up steps. */
    for (int i = 0; i < skipped; i++) walked += step;
    for (int i = 0; i < count; i++, walked += step) {
        union weight *weights = taps->weights + (size_t)i * longest;
        double centre = (skipped + i + 0.5) * step, total = 0;
        int first = (int)(centre + 0.5) - longest / 2, end = first + longest;
        if (copies) {
            first = within(t->antialias ? walked : (skipped + i) * step, 0, before - 1), end = first + 1;
        } else if (t->antialias) {
            first = within(centre - radius + 0.5, 0, before), end = within(centre + radius + 0.5, 0, before);
        }
        runs[i] = (struct run){first, end - first};
        for (int adding = 1; adding >= 0; adding--)
            for (int k = first; k < end; k++) {
                double w = copies ? 1 : weight_at(t, (k - centre + 0.5) * (1 / widening));
                if (adding) total += w;
                else if (!t->antialias) weights[k - first].real = w / total;
                else weights[k - first].whole = total ? w / total * (1 << FRACTION_BITS) + (w < 0 ? -0.5 : 0.5) : 0;
            }
    }
    return 1;
}

static uint8_t to_byte(int32_t sum) { return within((sum + (1 << (FRACTION_BITS - 1))) >> FRACTION_BITS, 0, 255); }

/* Both passes read a picture whose first pixel along their axis has the number `origin`. */
VECTORISED static void pass_across(struct picture from, const struct taps *taps, int origin, uint8_t *to) {
    for (int y = 0; y < from.size[DOWN]; y++)
        for (int x = 0; x < taps->count; x++) {
            const union weight *weights = taps->weights + (size_t)x * taps->longest;
            const uint8_t *pixel = from.rgb + y * from.row_bytes + 3 * (size_t)(taps->runs[x].first - origin);
            sums sum = {0};
            bytes four; /* The fourth byte is the next pixel's, so the last pixel is read apart. */
            for (int left = taps->runs[x].length; --left; pixel += 3) {
                __builtin_memcpy(&four, pixel, 4);
                sum += __builtin_convertvector(four, sums) * weights++->whole;
            }
            sum += (sums){pixel[0], pixel[1], pixel[2]} * weights->whole;
            for (int c = 0; c < 3; c++) *to++ = to_byte(sum[c]);
        }
}

VECTORISED static void pass_down(struct picture from, const struct taps *taps, int origin, uint8_t *to) {
    enum { PIECE = 1024 };
    size_t width = 3 * (size_t)from.size[ACROSS];
    for (int y = 0; y < taps->count; y++)
        for (size_t x = 0; x < width; x += PIECE) {
            int32_t sum[PIECE] = {0}, count = width - x < PIECE ? width - x : PIECE;
            for (int k = 0; k < taps->runs[y].length; k++) {
                const uint8_t *row = from.rgb + (taps->runs[y].first - origin + k) * from.row_bytes + x;
                int32_t weight = taps->weights[(size_t)y * taps->longest + k].whole;
                for (int i = 0; i < count; i++) sum[i] += row[i] * weight;
            }
            for (int i = 0; i < count; i++) to[y * width + x + i] = to_byte(sum[i]);
        }
}

/* Pillow rounds to bytes after each axis. The first pass makes only what the second reads. */
static int in_two_passes(struct picture from, const struct taps taps[2], int first, uint8_t *to) {
    const struct taps *second = &taps[!first];
    struct run last = second->runs[second->count - 1];
    int origin = second->runs[0].first;
    from.rgb += origin * (first == DOWN ? 3 : from.row_bytes);
    from.size[!first] = last.first + last.length - origin;
    struct picture half = from;
    half.size[first] = taps[first].count, half.row_bytes = 3 * (size_t)half.size[ACROSS];
    uint8_t *room = take_memory(half.size[DOWN] * half.row_bytes);
    if (!(half.rgb = room)) return 0;
    (first == DOWN ? pass_down : pass_across)(from, &taps[first], 0, room);
    (first == DOWN ? pass_across : pass_down)(half, second, origin, to);
    give_back(room);
    return 1;
}

/* As OpenCV samples: a few neighbours, in floats, with the edges repeated. */
static void sample(struct picture from, const struct taps taps[2], uint8_t *to) {
    for (int y = 0; y < taps[DOWN].count; y++)
        for (int x = 0; x < taps[ACROSS].count; x++)
            for (int c = 0; c < 3; c++) {
                float sum = 0;
                for (int i = 0; i < taps[ACROSS].longest; i++) {
                    size_t column = within(taps[ACROSS].runs[x].first + i, 0, from.size[ACROSS] - 1);
                    float part = 0;
                    for (int j = 0; j < taps[DOWN].longest; j++) {
                        size_t row = within(taps[DOWN].runs[y].first + j, 0, from.size[DOWN] - 1);
                        part += from.rgb[row * from.row_bytes + 3 * column + c] * taps[DOWN].weights[y * taps[DOWN].longest + j].real;
                    }
                    sum += part * taps[ACROSS].weights[x * taps[ACROSS].longest + i].real;
                }
                *to++ = within(sum + 0.5f, 0, 255);
            }
}

/* The crop, with channels last. */
static int resize(const struct transform *t, struct picture from, uint8_t *to) {
    int64_t size[2];
    for (int axis = 0; axis < 2; axis++) {
        int64_t in_proportion = (int64_t)t->resize[!axis] * from.size[axis] / from.size[!axis];
        size[axis] = t->stretch || in_proportion < t->resize[axis] ? t->resize[axis] : in_proportion;
    }
    if (size[DOWN] > t->most_pixels / size[ACROSS]) return POLU_THIN_PICTURE;
    struct taps taps[2] = {0};
    int done = 1;
    for (int axis = 0; axis < 2; axis++) done = done && make_taps(&taps[axis], t, axis, from.size[axis], size[axis]);
    int64_t lower = from.size[DOWN] - size[DOWN], narrower = from.size[ACROSS] - size[ACROSS];
    if (done && t->antialias) done = in_two_passes(from, taps, lower > 0 && lower > 2 * narrower ? DOWN : ACROSS, to);
    else if (done) sample(from, taps, to);
    give_back(taps[ACROSS].runs), give_back(taps[DOWN].runs);
    return done ? POLU_OK : POLU_NO_MEMORY;
}

/* Bytes stay channels last. Floats are channels first, in 0 to 1. `luma` makes them grey. */
VECTORISED static void encode(const uint8_t *rgb, size_t pixels, const float *luma, int in_bytes, void *input) {
    uint8_t *as_bytes = input;
    float *as_floats = input;
    if (luma)
        for (size_t i = 0; i < pixels; i++) {
            float grey = 0;
            for (int c = 0; c < 3; c++) grey += rgb[3 * i + c] / 255.0f * luma[c];
            grey = grey < 1 ? grey : 1;
            if (in_bytes) as_bytes[i] = __builtin_rintf(grey * 255);
            else as_floats[i] = grey;
        }
    else if (in_bytes)
        __builtin_memcpy(input, rgb, 3 * pixels);
    else
        for (size_t i = 0; i < pixels; i++)
            for (int c = 0; c < 3; c++) as_floats[c * pixels + i] = rgb[3 * i + c] / 255.0f;
}
