"""The run directory: metrics, checkpoints and client state."""
