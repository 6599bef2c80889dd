"""Random generators: which kinds exist, how they are seeded, and whether code draws."""
