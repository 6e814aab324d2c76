"""The grouped GEMM: what one is, the two kernel families that run it, and the choice of its tile."""
