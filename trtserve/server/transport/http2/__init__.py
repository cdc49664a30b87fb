"""The default gRPC front end, on uvloop and libnghttp2. Framing, HPACK and flow control are the library's."""
