"""`trtserve exec`: accept the flags of trtexec 10 and print its output, using trtserve's builder and benchmark."""
