"""Graph rewrites that every build runs before it decides on shapes or precision."""
