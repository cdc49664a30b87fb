"""What the server and the clients share: gRPC messages, tensor encodings, statuses and credentials."""
