"""The HTTP/1.1 front end, for the REST API and the metrics. httptools (llhttp) parses the requests."""
