"""The ways in which a user can train a job's model, each as a benchmark can drive it."""
