"""The OpenAI-compatible HTTP front. It only translates to and from Relay."""
