"""Damages files for the tests."""


def with_each_bit_flipped(path, places=None):
    """Writes the file with one bit flipped at a time, in every byte or those at `places`, and yields what it wrote."""
    whole = path.read_bytes()
    for place in range(len(whole)) if places is None else places:
        for bit in range(8):
            damaged = bytearray(whole)
            damaged[place] ^= 1 << bit
            path.write_bytes(damaged)
            yield bytes(damaged)
    path.write_bytes(whole)
