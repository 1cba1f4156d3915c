"""Says why a head is slow. A bad head still gives the right text, so nothing else reports it."""
