"""A run's folder: its name, its lock and its records."""
