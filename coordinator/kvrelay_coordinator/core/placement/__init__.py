"""Which workers serve a request, and which request goes next."""
