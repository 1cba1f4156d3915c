"""Offers the public names under the module name that TensorRT-LLM uses, `tensorrt_llm.llmapi`."""

from decode.api import *  # noqa: F403
from decode.api import __all__ as __all__
