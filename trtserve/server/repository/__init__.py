"""The model repository: find a server's models on disk, read their configuration, and build and load them."""
