"""Recurrent layers on packed sequences. `ops/recurrent/chunked` has the same formulas in torch."""
