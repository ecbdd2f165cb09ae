"""Checks that the engine holds nothing."""

import asyncio

from rewardsteer.core import event_loop


def settle(*models):
    """Wait until cancellations have crossed the loop and the engine, and check that nothing is left."""
    for _ in range(5):
        event_loop.run(asyncio.sleep(0))
        models[0].engine.call(lambda: None)
    for model in models:
        assert (model.worker._running, model.worker._waiting, model.worker.tree.held) == ([], [], 0)
