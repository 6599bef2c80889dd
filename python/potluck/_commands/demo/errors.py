class DemoError(Exception):
    """A failure that the user can understand without a traceback."""
