"""Models, batching and request handlers. Nothing here knows a socket."""
