"""Sends tokens to the ranks that hold their experts, and brings the results back."""
