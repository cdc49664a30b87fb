"""Load an engine and run it. `engine` has the public classes, and `loaded` the interface that other packages use."""
