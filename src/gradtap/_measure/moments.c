/* All that the statistics of float32 entries need, in one pass. Torch takes five, and a call for each.
 * Each lane is a sum of its own, so the compiler can use vectors of any width, and a long tensor is cut into parts by
 * its length alone. Every CPU and every number of threads therefore gives the same bits. */

#include <stdint.h>
#include <string.h>

#define LANES 16 /* two vectors of AVX2, so that one's addition need not wait for the other's */
#define BLOCK (LANES * 64) /* entries that are summed in float32 before the sums move to doubles */
#define LEAST_PART (BLOCK * 32)
#define MOST_PARTS 256
#define SAMPLE 256

#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define FOR_EACH_CPU __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_CPU
#endif

typedef struct {
    double total, squares;
    int64_t zeros;
    int32_t peak; /* the bits of a magnitude. They sort as magnitudes do, with NaN on top. */
} Sums;

typedef struct {
    double total, squares, peak;
    int64_t zeros;
    float sample[SAMPLE];
} Moments;

typedef struct {
    const float *values, *base;
    int64_t count, part_size, parts;
    Sums *found; /* by part */
} Job;

/* Of the OpenMP runtime that torch uses. Threads of our own would compete with its threads, which wait by spinning. */
static struct {
    void (*parallel)(void (*work)(void *), void *job, unsigned threads, unsigned flags);
    int (*thread_number)(void), (*thread_count)(void);
} openmp;

void use_openmp(void *parallel, void *thread_number, void *thread_count) {
    openmp.parallel = parallel;
    openmp.thread_number = thread_number;
    openmp.thread_count = thread_count;
}

static inline void fetch_ahead(const float *place) { /* past the end too, where it does nothing */
    __builtin_prefetch((const void *)((uintptr_t)place + BLOCK * sizeof(float)));
}

/* `count` is a multiple of LANES, and at most BLOCK. */
static inline __attribute__((always_inline)) void add_block(
    Sums *found, const float *values, const float *base, int count
) {
    float total[LANES] = {0}, squares[LANES] = {0};
    int32_t largest[LANES] = {0}, zeros[LANES] = {0};
    for (int row = 0; row < count; row += LANES) {
        fetch_ahead(values + row);
        if (base) fetch_ahead(base + row);
        for (int lane = 0; lane < LANES; lane++) {
            const float x = base ? values[row + lane] - base[row + lane] : values[row + lane];
            int32_t bits;
            memcpy(&bits, &x, sizeof bits);
            bits &= INT32_MAX;
            total[lane] += x;
            squares[lane] += x * x;
            largest[lane] = bits > largest[lane] ? bits : largest[lane];
            zeros[lane] += bits == 0;
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        found->total += total[lane];
        found->squares += squares[lane];
        found->peak = largest[lane] > found->peak ? largest[lane] : found->peak;
        found->zeros += zeros[lane];
    }
}

/* Clang exports no function that it clones. */
FOR_EACH_CPU static Sums scan(const float *values, const float *base, int64_t count) {
    Sums found = {0};
    const int64_t whole = count - count % LANES;
    for (int64_t start = 0; start < whole; start += BLOCK) {
        const int size = whole - start < BLOCK ? (int)(whole - start) : BLOCK;
        if (base)
            add_block(&found, values + start, base + start, size);
        else
            add_block(&found, values + start, NULL, size);
    }
    if (whole < count) { /* the rest, padded with zeros */
        float rest[LANES] = {0}, base_rest[LANES] = {0};
        memcpy(rest, values + whole, (count - whole) * sizeof(float));
        if (base) memcpy(base_rest, base + whole, (count - whole) * sizeof(float));
        add_block(&found, rest, base_rest, LANES);
        found.zeros -= whole + LANES - count;
    }
    return found;
}

static void scan_parts(const Job *job, int64_t first, int64_t end) {
    for (int64_t part = first; part < end; part++) {
        const int64_t start = part * job->part_size, left = job->count - start;
        const float *base = job->base ? job->base + start : NULL;
        job->found[part] = scan(job->values + start, base, left < job->part_size ? left : job->part_size);
    }
}

/* Torch divides a tensor among its threads in the same order, so each finds its share in its own cache. */
static void scan_own_share(void *shared) {
    const Job *job = shared;
    const int64_t thread = openmp.thread_number(), threads = openmp.thread_count();
    scan_parts(job, job->parts * thread / threads, job->parts * (thread + 1) / threads);
}

static Sums scan_together(const float *values, const float *base, int64_t count, int threads) {
    if (count < 4 * LEAST_PART) return scan(values, base, count);
    Sums of_parts[MOST_PARTS], found = {0};
    const int64_t part_size = (count / (MOST_PARTS * LEAST_PART) + 1) * LEAST_PART;
    Job job = {values, base, count, part_size, (count + part_size - 1) / part_size, of_parts};
    if (threads > 1 && openmp.parallel)
        openmp.parallel(scan_own_share, &job, threads, 0);
    else
        scan_parts(&job, 0, job.parts);
    for (const Sums *part = of_parts; part < of_parts + job.parts; part++) {
        found.total += part->total;
        found.squares += part->squares;
        found.zeros += part->zeros;
        found.peak = part->peak > found.peak ? part->peak : found.peak;
    }
    return found;
}

/* Of `values - base`, or of `values` if `base` is null. The sample has every `stride`th entry, if that is not 0. */
static void measure(
    Moments *found, const float *values, const float *base, int64_t count, int64_t stride, int threads
) {
    const Sums sums = scan_together(values, base, count, threads);
    float peak;
    memcpy(&peak, &sums.peak, sizeof peak);
    found->total = sums.total;
    found->squares = sums.squares;
    found->peak = peak;
    found->zeros = sums.zeros;
    for (int64_t i = 0; stride && i < SAMPLE && i * stride < count; i++)
        found->sample[i] = values[i * stride] - (base ? base[i * stride] : 0);
}

Moments moments(const float *values, const float *base, int64_t count, int64_t stride, int threads) {
    Moments found = {0};
    measure(&found, values, base, count, stride, threads);
    return found;
}

/* Each of `spans` is the first four arguments of `moments`. */
void moments_of_each(const int64_t (*spans)[4], int64_t count, Moments *found, int threads) {
    for (int64_t i = 0; i < count; i++) {
        const int64_t *span = spans[i];
        const float *values = (const float *)(intptr_t)span[0], *base = (const float *)(intptr_t)span[1];
        measure(found + i, values, base, span[2], span[3], threads);
    }
}
