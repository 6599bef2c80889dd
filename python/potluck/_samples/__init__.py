"""Samples on their way through shared memory, and the batches that they become."""
