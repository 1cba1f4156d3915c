"""Says why a head is slow. Its text is always right, so nothing else would."""
