"""Runs a step on a GPU: Triton attention inside compiled layers inside one CUDA graph for each bucket."""

import logging

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from transformers.modeling_layers import GradientCheckpointingLayer

from rewardsteer.engine.cuda.attention import TritonAttention
from rewardsteer.engine.cuda.bucket import Bucket
from rewardsteer.engine.cuda.capture import Graphs
from rewardsteer.engine.model import PooledModel
from rewardsteer.engine.step import Step
from rewardsteer.errors import summary

COMPILER = "inductor"
PLAN_SIZE = 2**22
RECOMPILE_LIMIT = 64  # Layers of one class share torch's allowance, across all loaded models.
CHECKED_ROWS = 8

log = logging.getLogger("rewardsteer")


class GraphRunner:
    """Every step reads one fixed buffer and writes another, so that a graph can replay it.

    If compiling or capturing fails, at load or later, it warns and goes on without that.
    """

    max_tokens = 2048
    max_rows = 512

    def __init__(self, model: PooledModel, compiles: bool, captures: bool) -> None:
        self.model = model
        self.pool = model.pool
        self._plan = torch.zeros(PLAN_SIZE, dtype=torch.int32, device=model.device)
        self._logits: Tensor | None = None
        self._captures = captures
        self._graphs: Graphs | None = None
        layers = (module for module in model.model.modules() if isinstance(module, GradientCheckpointingLayer))
        self._compiled_layers = list(layers) if compiles else []  # That class is the base of all decoder layers.
        for layer in self._compiled_layers:
            layer.compile(backend=COMPILER)
        # Now, so that no request waits for it. The largest goes first, and the rest reuse its memory.
        for bucket in sorted(Bucket.every(self.max_tokens, self.max_rows), reverse=True):
            self._ensure_graph(bucket)

    @property
    def path(self) -> str:
        """Which of its three parts are in use."""
        parts = {"cuda graphs": self._captures, "compiled layers": bool(self._compiled_layers), "triton": True}
        return ", ".join(name for name, is_used in parts.items() if is_used)

    @torch.inference_mode()
    def run(self, step: Step) -> Tensor:
        """Write the step's keys and values, and return its logits, which the next step overwrites."""
        bucket = Bucket.of(step, self.max_rows)
        plan = torch.from_numpy(bucket.lay_out(step))
        if len(plan) > len(self._plan):
            self._graphs = None  # They read the old buffer.
            self._plan = self._plan.new_zeros(2 * len(plan))
        self._plan[: len(plan)].copy_(plan)
        self._ensure_graph(bucket)
        if self._graphs:
            self._graphs.replay(bucket)
        else:
            with self.pool.stepping(step):  # A model with recurrent states has no graphs.
                self._compile_and_forward(bucket)
        assert self._logits is not None
        return self._logits[: len(step.outputs)]

    @torch.inference_mode()
    def _ensure_graph(self, bucket: Bucket) -> None:
        if not self._captures or (self._graphs and bucket in self._graphs):
            return
        try:
            self._graphs = self._graphs or Graphs(self.model.device)
            self._capture(self._graphs, bucket)
        except Exception as error:
            log.warning("This model runs without CUDA graphs, because a capture failed with %s.", summary(error))
            self._captures = False
            self._graphs = None

    def _capture(self, graphs: Graphs, bucket: Bucket) -> None:
        """Running a step again writes the same cells again, which is harmless."""
        graphs.warm_up(lambda: self._compile_and_forward(bucket))
        assert self._logits is not None
        logits = self._logits[:CHECKED_ROWS]
        expected = logits.clone()
        graphs.capture(bucket, lambda: self._forward(bucket))
        logits.fill_(torch.nan)
        graphs.replay(bucket)
        if not torch.allclose(logits, expected, rtol=0.05, atol=0.05, equal_nan=True):
            raise RuntimeError("its replay does not give the step's logits")

    def _compile_and_forward(self, bucket: Bucket) -> None:
        try:
            self._forward(bucket)
        except TorchDynamoException as error:
            log.warning("This model runs without compiled layers, because compiling failed with %s.", summary(error))
            while self._compiled_layers:
                self._compiled_layers.pop()._compiled_call_impl = None
            self._forward(bucket)

    def _forward(self, bucket: Bucket) -> None:
        tokens, positions = (part.long() for part in self._plan[: bucket.writes_at].chunk(2))
        outputs = self._plan[bucket.outputs_at : bucket.tiles_at].long()
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            logits = self.model.forward(tokens, positions, outputs, TritonAttention(self._plan, bucket))
        if self._logits is None:
            self._logits = logits.new_empty(self.max_rows, logits.shape[1])
        self._logits[: bucket.rows] = logits
