"""The shipped recipes, which `fit --recipe` finds by bare name."""
