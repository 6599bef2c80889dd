"""Workers as Ray actors. Only a loader with `executor="ray"` imports this, and so Ray."""
