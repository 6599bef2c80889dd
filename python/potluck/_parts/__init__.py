"""The building blocks that are public under their own names. See docs/parts.md."""
