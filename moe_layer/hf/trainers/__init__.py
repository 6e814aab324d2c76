"""Swapped models under transformers' `Trainer` and TRL's trainers. Only this folder knows their private API."""
