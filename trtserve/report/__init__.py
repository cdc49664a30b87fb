"""Results as terminal output, JSON, CSV and HTML."""
