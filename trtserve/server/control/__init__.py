"""Model management: decide which models are loaded, and apply that in every server process."""
