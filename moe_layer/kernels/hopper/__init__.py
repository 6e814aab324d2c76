"""The grouped products for Hopper, in Gluon: persistent, with one loader feeding two groups of warps that multiply."""
