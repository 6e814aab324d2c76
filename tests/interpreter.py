"""Triton's interpreter, several times quicker. The only test file that touches its private API.

It patches `triton.language` anew at every call from one device function to another, which takes most of its time.
Once per launch is enough.
"""


def patch_once_per_launch():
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
