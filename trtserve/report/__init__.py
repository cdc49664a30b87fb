"""Terminal and JSON views."""
