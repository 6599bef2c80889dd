"""The DataLoader, from its arguments down to its place in a feed."""
