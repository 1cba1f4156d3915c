"""Has the target write training data: replies, and prompts too if the run has none.
`shard_generator` stores what a `ReplyGenerator` writes, which is `local`, `remote` or that of a `shared_target`."""
