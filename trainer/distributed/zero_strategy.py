"""Lightning's DeepSpeed strategy, mended for accumulation and for the CPU."""

import logging
import os
import warnings
from typing import Any

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn

from spec_common.errors import InputError
from trainer.training.loss import Objective


def zero_strategy(config: dict[str, Any], environment: ClusterEnvironment, device_type: str) -> "Zero":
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
        raise InputError(f"DeepSpeed refuses parallel.deepspeed_config: {cause}. Mend that file.") from error
    return Zero(config=config, cluster_environment=environment, logging_level=logging.ERROR)


class Zero(DeepSpeedStrategy):
    """Weights stay in float32, and the module applies autocast itself, so a step is the one that one process takes."""

    @property
    def root_device(self) -> torch.device:
        device = super().root_device
        return torch.device(device.type, device.index or 0)  # DeepSpeed needs an index, on the CPU too

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # without the check for CUDA

    def setup_distributed(self) -> None:
        """The ranks have met already, to write their data."""
        import deepspeed

        self._set_node_environment_variables()
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)

    def init_deepspeed(self) -> None:
        from deepspeed.utils import set_z3_leaf_modules

        # Stage 3 would gather a weight at each use, and hang: ranks differ in how many chunks of logits they make.
        set_z3_leaf_modules(self.model, [Objective])
        super().init_deepspeed()

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Lightning has divided by the number of accumulated batches, and DeepSpeed would do so again."""
        return super().backward(closure_loss, optimizer, *args, scale_wrt_gas=False, **kwargs)

    def teardown(self) -> None:
        """Lightning would move the module to the host, which stage 3's hooks need not survive."""

    def wait_for_gradients(self) -> None:
        """With offload, DeepSpeed copies them to the host without blocking, and the host may read them too soon."""
        assert self.config is not None
        if self.root_device.type == "cuda" and self.config["zero_optimization"].get("offload_optimizer"):
            torch.cuda.synchronize(self.root_device)

    def gradient_piece(self, weight: nn.Parameter) -> Tensor | None:
        """This rank's part of the step's gradient, between the last backward pass and the optimizer."""
        from deepspeed.utils import safe_get_local_grad

        if self.zero_stage_3:
            return safe_get_local_grad(weight)
        # The public way, `safe_get_full_grad`, would send every gradient between the ranks a second time.
        linked: Any = weight
        return linked._hp_mapping and linked._hp_mapping.get_lp_grad_fragment(linked._index_in_param_group)

    def whole_weights(self, module: nn.Module) -> Any:
        """A context for all ranks to enter, in which `module` has its weights."""
        import deepspeed

        return deepspeed.zero.GatheredParameters(list(module.parameters()), enabled=self.zero_stage_3)
