"""Messages in, text out: routing a request to a backend, and turning its tokens into a reply."""
