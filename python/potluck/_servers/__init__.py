"""Starts the hub and other servers in the background."""
