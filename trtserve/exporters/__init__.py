"""Export an engine or a model for other tools. `formats` has the entry point and the table of formats."""
