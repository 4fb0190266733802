/* Calls a kernel that Tilewise exported. From the repository's root, for an Arm board:
 *
 *   python examples/export_snake.py build/snake aarch64
 *   aarch64-linux-gnu-gcc -static -I build/snake examples/call_snake.c build/snake/snake.o -o build/snake/call
 *   qemu-aarch64 build/snake/call
 *
 * For this machine, export with `cpu` and compile with cc. Both print the same numbers.
 */
#include <stdio.h>

#include "snake.h"

enum { CHANNELS = 2, SAMPLES = 5 };

int main(void) {
    const float alpha[CHANNELS] = {0.5f, 2.0f};
    float x[CHANNELS * SAMPLES], y[CHANNELS * SAMPLES];
    for (int i = 0; i < CHANNELS * SAMPLES; i++) {
        x[i] = (float)(i % SAMPLES - 2);
    }

    snake(x, alpha, y, CHANNELS * SAMPLES);

    for (int i = 0; i < CHANNELS * SAMPLES; i++) {
        printf("snake(%g, %g) = %.9g\n", x[i], alpha[i / SAMPLES], y[i]);
    }
    return 0;
}
