"""Runs a step on a GPU: Triton attention inside compiled layers inside one CUDA graph for each bucket."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rewardsteer.engine.cuda.attention import TritonAttention
from rewardsteer.engine.cuda.bucket import Bucket
from rewardsteer.engine.model import PooledModel
from rewardsteer.engine.step import Step

COMPILER = "inductor"
PLAN_SIZE = 2**22
RECOMPILE_LIMIT = 64  # Layers of one class share torch's allowance, across all loaded models.


class GraphRunner:
    """Every step reads one fixed buffer and writes another. Off CUDA it does the same without graphs, for tests."""

    max_tokens = 2048
    max_rows = 512
    path = "cuda graphs"

    def __init__(self, model: PooledModel) -> None:
        self.model, self.pool = model, model.pool
        self._plan = torch.zeros(PLAN_SIZE, dtype=torch.int32, device=model.device)
        self._logits: Tensor | None = None
        self._replays: dict[Bucket, Callable[[], None]] = {}
        # Models without this flag branch on their data (experts, for one), which no graph can record.
        static = bool(getattr(model.model, "_can_compile_fullgraph", False)) and not _has_experts(model)
        self._memory = torch.cuda.graph_pool_handle() if static and model.device.type == "cuda" else None
        if static:
            for layer in model.model.modules():
                if isinstance(layer, GradientCheckpointingLayer):  # the base class of all decoder layers
                    layer.compile(backend=COMPILER)

    def run(self, step: Step) -> Tensor:
        bucket = Bucket.of(step)
        plan = torch.from_numpy(bucket.lay_out(step))
        if len(plan) > len(self._plan):
            self._plan = self._plan.new_zeros(2 * len(plan))
            self._replays.clear()
            self._memory = self._memory and torch.cuda.graph_pool_handle()
        self._plan[: len(plan)].copy_(plan)
        if bucket not in self._replays:
            self._replays[bucket] = self._capture(partial(self._forward, bucket))
        self._replays[bucket]()
        assert self._logits is not None
        return self._logits[: len(step.outputs)]

    def _forward(self, bucket: Bucket) -> None:
        tokens, positions = (part.long() for part in self._plan[: bucket.writes_at].chunk(2))
        outputs = self._plan[bucket.outputs_at : bucket.tiles_at].long()
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            logits = self.model.forward(tokens, positions, outputs, TritonAttention(self._plan, bucket))
        if self._logits is None:
            self._logits = logits.new_empty(self.max_rows, logits.shape[1])
        self._logits[: bucket.rows] = logits

    def _capture(self, forward: Callable[[], None]) -> Callable[[], None]:
        if self._memory is None:
            return forward
        forward()  # Compiles what is new. Running a step twice writes the same cells twice, which is harmless.
        graph = torch.cuda.CUDAGraph()
        # Thread-local, because a user's reward may be using the GPU on another thread.
        with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
            forward()
        return graph.replay


def _has_experts(model: PooledModel) -> bool:
    return any(name.endswith(".experts") for name, _ in model.model.named_modules())
