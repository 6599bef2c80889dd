"""Looks into the user's objects and code. `traversal.py` explains how."""
