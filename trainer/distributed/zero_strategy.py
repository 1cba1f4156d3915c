"""Adapts Lightning's DeepSpeed strategy, so that gradient accumulation is scaled correctly and CPUs work."""

import logging
import os
import warnings
from typing import Any

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn

from spec_common.errors import InputError


def zero_strategy(
    config: dict[str, Any], environment: ClusterEnvironment, device_type: str, leaf_class: type[nn.Module]
) -> "ZeroStrategy":
    """Imports DeepSpeed, validates `config`, and returns the strategy. ZeRO-3 gathers a `leaf_class` as a whole."""
    os.environ["DS_ACCELERATOR"] = device_type
    logging.disable(logging.WARNING)  # on a CPU it warns, on stdout, that it found no GPU
    try:
        import deepspeed
    finally:
        logging.disable(logging.NOTSET)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    if device_type == "cpu":  # its shared-memory collectives would be compiled at start-up, and Gloo's will do
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    try:
        deepspeed.runtime.zero.config.get_zero_config(config)
    except (ValueError, AssertionError) as error:
        cause = " ".join(str(error).split("[type=")[0].split())
        raise InputError(f"DeepSpeed refuses parallel.deepspeed_config: {cause}. Fix that file.") from error
    return ZeroStrategy(leaf_class, config=config, cluster_environment=environment, logging_level=logging.ERROR)


class ZeroStrategy(DeepSpeedStrategy):
    """Keeps weights in float32 and leaves autocast to the module, so that a step equals that of a single process."""

    def __init__(self, leaf_class: type[nn.Module], **options: Any) -> None:
        super().__init__(**options)
        self.leaf_class = leaf_class

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return torch.device(device.type, device.index or 0)  # DeepSpeed needs an index, on the CPU too

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # without the check for CUDA

    def setup_distributed(self) -> None:
        """Initialises DeepSpeed on the process group that the ranks already set up to prepare their data."""
        import deepspeed

        self._set_node_environment_variables()
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)

    def init_deepspeed(self) -> None:
        from deepspeed.utils import set_z3_leaf_modules

        # Stage 3 would gather an output layer at each use, and hang: ranks differ in how many chunks of logits they
        # make. A leaf is gathered whole, but its large layers have been sharded already, by `sharded_layers.py`.
        set_z3_leaf_modules(self.model, [self.leaf_class])
        super().init_deepspeed()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Turns off DeepSpeed's division by the number of accumulated batches, which Lightning has already done."""
        return super().backward(closure_loss, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def teardown(self) -> None:
        """Does nothing. Lightning would move the module to the host, which may break stage 3's hooks."""

    def wait_for_gradients(self) -> None:
        """Waits for offloaded gradients, which DeepSpeed copies to the host asynchronously."""
        assert self.config is not None
        if self.root_device.type == "cuda" and self.config["zero_optimization"].get("offload_optimizer"):
            torch.cuda.synchronize(self.root_device)

    def gradient_shard(self, weight: nn.Parameter) -> Tensor | None:
        """Returns this rank's shard of a gradient. Call it between the last backward pass and the optimizer step."""
        from deepspeed.utils import safe_get_local_grad

        if self.zero_stage_3:
            return safe_get_local_grad(weight)
        # The public way, `safe_get_full_grad`, would send every gradient between the ranks a second time.
        linked: Any = weight
        if not linked._hp_mapping:  # no part of this weight is on this rank
            return None
        return linked._hp_mapping.get_lp_grad_fragment(linked._index_in_param_group)

    def gathered_weights(self, module: nn.Module) -> Any:
        """Returns a context in which `module` has its full weights. All ranks must enter it."""
        import deepspeed

        return deepspeed.zero.GatheredParameters(list(module.parameters()), enabled=self.zero_stage_3)
