"""The KServe v2 request handlers, for gRPC and HTTP. Handlers take and return messages, and use no socket."""
