"""Users' files as they come: every container, and every shape of row."""
