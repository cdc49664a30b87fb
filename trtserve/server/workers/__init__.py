"""`serve --workers`: a supervisor that shares connections among several server processes."""
