import json

import numpy as np

from esfusion.models.embedder import shortest_decimals
from esfusion.wire import dumps


def test_any_float32_reads_back_the_same():
    numbers = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    limits = np.finfo(np.float32)
    edges = np.array([0, -0.0, limits.max, limits.min, limits.smallest_subnormal], np.float32)
    vector = np.concatenate([numbers[np.isfinite(numbers)], edges])
    assert np.array(json.loads(dumps(shortest_decimals(vector))), np.float32).tobytes() == vector.tobytes()


def test_a_number_has_no_more_digits_than_float32_needs():
    vector = np.array([0.1, 1, -250, *np.random.default_rng(0).normal(0, 0.05, 10_000)], np.float32)
    assert shortest_decimals(vector) == [float(str(number)) for number in vector]
