"""Training scripts that the tests launch. Each rank reports what it saw as JSON."""
