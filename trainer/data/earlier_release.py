"""Lets a run that an earlier release stopped resume on the same samples that it was training on.

That release rendered some chats differently, so the same rows may now give other samples than its checkpoint expects.
"""

from spec_common.errors import InputError
from trainer.checkpoint_file import newest_checkpoint, read_checkpoint
from trainer.data.generation.shard_generator import KEY_PREFIX
from trainer.data.shards import Samples, stored_key
from trainer.run_dir import RunDir


def samples_of_earlier_release(run: RunDir, weights_hash: str, vocab_size: int) -> Samples | None:
    """Returns the stored samples if that release wrote them, and the checkpoint was trained on exactly those."""
    paths = sorted([*run.data.glob("given-*.safetensors"), *run.data.glob("replies*.safetensors")])
    if not paths or (stored_key(paths[0]) or "").startswith(KEY_PREFIX):
        return None
    checkpoint = newest_checkpoint(run)
    if checkpoint is None:
        return None
    try:
        samples = Samples(paths, vocab_size)
    except InputError:  # A damaged shard is rebuilt from the data.
        return None
    return samples if read_checkpoint(checkpoint)["data_hash"] == f"{weights_hash} {samples.hash}" else None
