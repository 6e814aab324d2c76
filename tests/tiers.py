"""Keeps the default suite short."""

import pytest
import torch

slow_in_the_interpreter = () if torch.cuda.is_available() else pytest.mark.slow


def slow_but(cases, *quick):
    """Parameters of which only `quick` run without --slow."""
    assert all(case in cases for case in quick)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]
