"""The inference server. docs/development.md draws a request's path through these packages."""
