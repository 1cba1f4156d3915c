"""Saves and loads heads: in Headstart's own format, and in those of other engines and trainers.
`load.load_head` reads any format, `export.write_head` writes any, and `engines` says which engine runs which head."""
