"""`trtserve doctor`: describe this machine, and test that its backends work."""
