"""The fronts. Each only translates between its protocol and the one request path."""
