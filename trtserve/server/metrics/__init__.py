"""What the server counts, and its Prometheus endpoint's text."""
