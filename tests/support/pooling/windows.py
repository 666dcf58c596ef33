import numpy as np


def sums(values, window):
    return np.add.reduceat(values, np.arange(0, values.shape[-1], window), axis=-1)
