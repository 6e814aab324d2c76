"""The grouped GEMMs for Hopper, in Gluon: persistent, with one producer feeding two groups of warps that multiply."""
