"""The processes that run the user's dataset, and what they do."""
