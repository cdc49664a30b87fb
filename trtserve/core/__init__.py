"""Types that every layer shares: tensors, shapes, configuration and errors."""
