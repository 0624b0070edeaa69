"""The kinds of request. A new one is a file here, with a Request and its Job, and one method of Relay."""
