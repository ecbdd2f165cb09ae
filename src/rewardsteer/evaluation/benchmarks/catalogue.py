"""The benchmarks by name."""

from rewardsteer.evaluation.benchmarks.alpaca import AlpacaEval
from rewardsteer.evaluation.benchmarks.base import Benchmark
from rewardsteer.evaluation.benchmarks.commongen import CommonGen
from rewardsteer.evaluation.benchmarks.harmlessness import Harmlessness
from rewardsteer.evaluation.benchmarks.mt_bench import MtBench
from rewardsteer.evaluation.benchmarks.xsum import XSum

BENCHMARKS: dict[str, type[Benchmark]] = {
    each.name: each for each in (AlpacaEval, MtBench, CommonGen, XSum, Harmlessness)
}
