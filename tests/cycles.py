"""Finds tensors that only Python's collector would free. It runs by a count of objects, whatever memory they hold."""

import gc

import torch


def shapes_left_in_cycles(action):
    """Of a second call, since the first may import and compile."""
    action()
    collects = gc.isenabled()
    gc.freeze()  # The collection then sees only what the call makes.
    gc.disable()
    try:
        action()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return [tuple(each.shape) for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
        if collects:
            gc.enable()
