"""Lowering rewrites a float graph, by a precision plan, into the form that one backend takes."""
