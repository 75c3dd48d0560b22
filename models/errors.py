class ModelError(ValueError):
    """A network cannot be built with these settings. The message names the cause and the fix."""
