"""Recurrent layers and short convolutions on packed sequences, starting afresh at each document."""
