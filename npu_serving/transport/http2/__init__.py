"""The server's side of HTTP/2 without I/O, on libnghttp2 or else on the h2 library."""
