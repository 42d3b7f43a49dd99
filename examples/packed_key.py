"""A sort key with more fields than an int64 has room for.

    fxlint check examples/packed_key.py:event_order          # int-overflow
    fxlint check examples/packed_key.py:fixed_event_order    # nothing

16 bits of sensor and 48 bits of time make 64, and the last one is the sign: events from sensor
32,768 up sort before all the others.
"""

import torch

SENSORS, TICKS = 2**16, 2**48


def event_order(sensor, tick):
    key = sensor.clamp(0, SENSORS - 1) * TICKS + tick.clamp(0, TICKS - 1)
    return key.argsort()


def fixed_event_order(sensor, tick):
    by_tick = tick.argsort(stable=True)
    return by_tick[sensor[by_tick].argsort(stable=True)]


def get_inputs():
    return torch.randint(100, (64,)), torch.randint(10**9, (64,))
