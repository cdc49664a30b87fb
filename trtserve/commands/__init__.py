"""The work of each command, as typed functions that never print. `cli` parses arguments and calls these."""
