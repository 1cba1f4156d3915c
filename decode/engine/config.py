"""Holds the engine's settings, and resolves their defaults for a target and a drafter."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from decode.drafters.base import Drafter
from decode.engine.cuda_graphs import CudaGraphConfig, supports_graphs
from decode.kv_cache.cache import KvCacheConfig
from decode.model.target import Target
from decode.verify.base import Verifier

# A CPU is already at full speed on a short chunk, and the reference attention's square mask makes long ones slower.
CPU_TOKEN_BUDGET = 288
GPU_TOKEN_BUDGET = 4096
HYBRID_GPU_TOKEN_BUDGET = 1024  # Recurrent layers keep a record of every row of a step.


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """Every engine is built from one of these. `resolve` is the only place that fills in a field left at None."""

    kv_cache: KvCacheConfig = field(default_factory=KvCacheConfig)
    max_batch_size: int = 32
    max_seq_len: int | None = None  # None is the target's limit.
    min_context: int = 0  # The KV cache holds a request of this length, even beyond the limits of `kv_cache`.
    max_num_tokens: int | None = None  # the token budget: the rows of one step, for its prompts and its drafts
    verifier: Verifier | None = None  # None accepts a draft token when it equals the target's own choice.
    # Whether the draft shrinks where a smaller one is faster. None does so unless that could change the text.
    adaptive_draft: bool | None = False
    draft_limit: Callable[[int], int] | None = None  # gives the most draft tokens for a batch size
    # Whether a step is launched before the last one's results are read. None does so on a GPU.
    overlap: bool | None = None
    cuda_graphs: CudaGraphConfig | None = field(default_factory=CudaGraphConfig)  # None turns them off.
    # Whether every kind of step runs once at start, and the KV cache leaves them room. None does so on a GPU.
    warm_up: bool | None = None

    def resolve(self, target: Target, drafter: Drafter) -> "EngineConfig":
        """Fills in the defaults, and turns off what this target, drafter or verifier cannot do."""
        on_cpu = target.device.type == "cpu"
        verifier = self.verifier or Verifier()
        adaptive_draft = self.adaptive_draft
        if adaptive_draft is None:
            # Timings choose the draft size, so a seed would not fix the text of a verifier that depends on the draft.
            adaptive_draft = not verifier.depends_on_draft
        wants_overlap = not on_cpu if self.overlap is None else self.overlap
        cuda_graphs = self.cuda_graphs if supports_graphs(target) else None
        wants_warm_up = target.device.type == "cuda" if self.warm_up is None else self.warm_up
        gpu_token_budget = HYBRID_GPU_TOKEN_BUDGET if target.recurrent.layout else GPU_TOKEN_BUDGET
        return replace(
            self,
            max_seq_len=min(self.max_seq_len or target.max_positions, target.max_positions),
            max_num_tokens=self.max_num_tokens or (CPU_TOKEN_BUDGET if on_cpu else gpu_token_budget),
            verifier=verifier,
            adaptive_draft=adaptive_draft,
            overlap=wants_overlap and drafter.supports_overlap and not verifier.needs_tokens,
            cuda_graphs=cuda_graphs,
            warm_up=wants_warm_up or cuda_graphs is not None,
        )

    @property
    def may_pause_speculation(self) -> bool:
        """Tells whether some steps may run without a draft, so that the drafter has to catch up afterwards."""
        return bool(self.adaptive_draft or self.draft_limit)
