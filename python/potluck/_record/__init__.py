"""The file that `record=` writes and `replay=` reads. `_loader/recording.py` uses it."""
