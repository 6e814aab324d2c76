"""Where a job's model comes from, and the adapters that it gets."""
