"""The rules by which the target accepts a path of a draft tree."""
