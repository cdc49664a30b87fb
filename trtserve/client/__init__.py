"""The gRPC clients, for trtserve and for any other KServe v2 server."""
