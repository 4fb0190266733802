/* Written by Tilewise for stage2.o: aarch64-unknown-linux-gnu, cortex-a53 or later, precision "high". */
#ifndef TILEWISE_stage2_H
#define TILEWISE_stage2_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * product: input, float32, count elements
 * y: output, float32, count elements
 *
 * An output may be the very array of an input that has count elements of the same size.
 * Arrays must not overlap in any other way. The function keeps no state and allocates
 * nothing.
 */
void stage2(const float *product, float *y, size_t count);

#ifdef __cplusplus
}
#endif

#endif
