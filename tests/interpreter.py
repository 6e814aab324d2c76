"""Repairs to Triton's interpreter. The only test file that touches its private API."""

import torch


def patch_once_per_launch():
    """It patches `triton.language` anew at every call between device functions, which takes most of its time."""
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def fresh_launch(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch


def round_fp8_as_hardware_does():
    """Its own conversion rounds ties up, and drops a carry into the exponent."""
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def by_torch(values, source, target, rounding):
        if target == tl.float8e4nv:
            return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if (source, target) == (tl.float8e4nv, tl.float32):
            return torch.tensor(values).view(torch.float8_e4m3fn).float().numpy()
        return convert(values, source, target, rounding)

    interpreter._convert_float = by_torch


def multiply_bfloat16():
    """It would multiply the bits as integers. Its other arithmetic in bf16 stays wrong, and the kernels need none."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    dot = interpreter.InterpreterBuilder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    interpreter.InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, widened(a), widened(b), *rest)
