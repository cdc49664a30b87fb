"""From the files that a server was given to the models that it serves."""
