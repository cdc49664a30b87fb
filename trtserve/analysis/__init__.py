"""What can be told about a graph without running it."""
