"""What operators see of requests: metrics, log lines, spans and the live page. None of it holds a client's text."""
