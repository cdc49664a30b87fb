"""The kinds of model that the server can host, and the registry of loaded models."""
