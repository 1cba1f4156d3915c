"""Converts tiny test models to float32 GGUF files with llama.cpp's own converter, whose source is the first argument.

The converter knows only published tokenizers, so a list of dummy tokens takes the place of a tiny model's.
"""

import json
import sys
from pathlib import Path


def set_dummy_vocab(converter):
    writer = converter.gguf_writer
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<{token_id}>" for token_id in range(converter.hparams["vocab_size"])])
    writer.add_bos_token_id(converter.hparams["bos_token_id"])
    writer.add_eos_token_id(converter.hparams["eos_token_id"])


def main(source, *folders):
    sys.path[:0] = [source, str(Path(source, "gguf-py"))]
    import gguf
    from conversion import get_model_class

    for folder in map(Path, folders):
        (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
        converter_class = get_model_class(architecture)
        converter_class.set_vocab = set_dummy_vocab
        converter_class(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf")).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
