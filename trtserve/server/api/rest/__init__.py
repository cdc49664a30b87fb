"""KServe v2 over HTTP, with Triton's extensions, on the same models and handlers as gRPC."""
