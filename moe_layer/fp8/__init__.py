"""FP8 experts: the number format, and the lifetime of quantised weights. `docs/fp8.md` has the arithmetic."""
