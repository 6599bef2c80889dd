"""Potluck beside torch's DataLoader, tf.data service, TensorSocket and Ray's object store.

Run it from the repository's root: python -m benchmarks.peers
"""
