"""The default gRPC front end. ngh2 (libnghttp2) does the HTTP/2 framing, HPACK and flow control."""
