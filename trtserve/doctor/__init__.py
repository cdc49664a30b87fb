"""What this machine has, and whether it works: `doctor` and its self-test."""
