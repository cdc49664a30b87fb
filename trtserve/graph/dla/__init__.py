"""Which nodes a Jetson's DLA can run, and why the others leave it."""
