"""The command line: parse, call the library, print. Imports are deferred, so that `--help` is fast."""
