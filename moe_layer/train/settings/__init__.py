"""A job's settings: their schema, and how the command line fills it."""
