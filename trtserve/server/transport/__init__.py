"""The network front ends: gRPC and HTTP/1.1 connections, ports and TLS."""
