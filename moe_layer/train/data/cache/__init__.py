"""Keeps tokens on disk, so that each file is tokenised once."""
