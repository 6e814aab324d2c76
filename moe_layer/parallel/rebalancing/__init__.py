"""Evens out the ranks' work by moving experts between them."""
