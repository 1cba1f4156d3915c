"""Everything that proposes draft trees."""
