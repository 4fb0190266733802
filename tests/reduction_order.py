"""The order of a sum, written from its description in docs/reductions.md, and odd layouts."""

import numpy as np


def sum_in_order(x, axis):
    """In x's own dtype."""
    x = np.moveaxis(x, axis, 0)
    x = np.concatenate([x, np.zeros((-len(x) % 256, *x.shape[1:]), x.dtype)])
    blocks = x.reshape(-1, 16, 16, *x.shape[1:])
    lanes = np.zeros_like(blocks[:, 0])
    for step in range(16):
        lanes += blocks[:, step]
    for half in (8, 4, 2, 1):
        lanes = lanes[:, :half] + lanes[:, half:]
    totals = lanes[:, 0]
    while len(totals) > 1:
        paired = len(totals) // 2 * 2
        totals = np.concatenate([totals[:paired:2] + totals[1:paired:2], totals[paired:]])
    return totals[0]


def scrambled(x, rng, swaps=True):
    """The same values, with the axes in any order in memory, and some spaced out or reversed."""
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, 1, -1, 2], x.ndim)
    dtype = x.dtype.newbyteorder() if swaps and rng.random() < 0.1 else x.dtype
    room = np.empty([x.shape[axis] * abs(steps[axis]) for axis in order], dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, it) for it in steps)]
    view[...] = x
    return view
