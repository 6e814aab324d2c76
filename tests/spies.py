"""Watching calls on a rank, whose process ends with its test."""


def before(owner, method, action):
    """Calls `action` with the arguments of each call of `owner.method`, before it."""
    original = getattr(owner, method)

    def patched(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, patched)
