"""Starts the ranks of a job, joins them, and stops them together."""
