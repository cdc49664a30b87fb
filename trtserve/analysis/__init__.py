"""Static analysis of a model's cost, memory and fit on a device. The entry point is `commands.analyze`."""
