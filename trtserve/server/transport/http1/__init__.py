"""HTTP/1.1 on the gRPC front end's own loop. Parsing is llhttp's job."""
