/* Small kernels with one planted fault each, beside correct ones. All take (in, out, n). */
#include <math.h>

void smooth(const float *in, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = 0.5f * (in[i] + in[i + 1 < n ? i + 1 : i]);
}

/* The stray values have a weight of zero, so the answer is right until one of them is NaN. */
void over_read(const float *in, float *out, int n) {
    for (int i = 0; i < n; i++) {
        volatile float weight = i + 3 < n ? 0.5f : 0.0f;
        out[i] = in[i] + weight * in[i + 3];
    }
}

void under_read(const float *in, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = in[i] - in[i - 2];
}

/* fmaxf and fminf both ignore a NaN. */
void max_over_read(const float *in, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = fmaxf(in[i], in[i + 1]);
}

void min_over_read(const float *in, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = fminf(in[i], in[i + 1]);
}

/* Copies whole groups of eight, so it moves one guard zone's contents into another. */
void over_write(const float *in, float *out, int n) {
    for (int i = 0; i < (n + 7) / 8 * 8; i++) out[i] = in[i];
}

void under_write(const float *in, float *out, int n) {
    for (int i = -1; i < n; i++) out[i] = 0.0f;
}

void skips_tail(const float *in, float *out, int n) {
    for (int i = 0; i < n / 4 * 4; i++) out[i] = 2.0f * in[i];
}

void accumulates(const float *in, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] += in[i];
}

/* The backward pass of a stencil whose last neighbour has a weight of zero. */
void scatters(const float *in, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = in[i];
    for (int i = 0; i < n; i++) {
        volatile float weight = i + 1 < n ? 0.5f : 0.0f;
        out[i + 1] += weight * in[i];
    }
}

void reciprocal(const float *in, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = 1.0f / in[i];
}
