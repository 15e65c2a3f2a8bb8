"""Makes a reward call that hangs, or that takes its process down, cost one row and not the run."""

import asyncio
import ctypes
import faulthandler
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import ray
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker

from grpo_plugins.hosts.verl.rollout.reward_request import RewardRequest
from grpo_plugins.hosts.verl.sources.rewards import Rewards

RESTART_GRACE = 10
"""Seconds past the limit before a worker in which nothing finishes counts as frozen."""


def time_limited(function: Callable, seconds: float) -> Callable:
    """Wrap a reward function in a time limit.

    The clock starts with the call, so a row that waits in a long queue loses nothing.
    """
    message = f"the reward function took more than reward_timeout={seconds:g} s"

    async def limited_coroutine(*args: Any, **kwargs: Any) -> Any:
        try:
            async with asyncio.timeout(seconds) as limit:
                return await function(*args, **kwargs)
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(message) from None
            raise

    def limited(*args: Any, **kwargs: Any) -> Any:
        # A thread of its own, since one that hangs must not use up a place in verl's pool.
        result: Future = Future()

        def call() -> None:
            try:
                result.set_result(function(*args, **kwargs))
            except Exception as error:
                result.set_exception(error)
            except BaseException as error:  # such as sys.exit() in a response's code, which must not end the worker
                result.set_exception(RuntimeError(f"the reward function raised {error!r}"))

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        if wait([result], seconds).done:
            return result.result()
        # Ends a busy loop, which would slow every later call. A blocked thread stays, at no cost.
        if thread.is_alive():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
        raise TimeoutError(message)

    return limited_coroutine if inspect.iscoroutinefunction(function) else limited


class GuardedRewardWorker(RewardLoopWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._limit = self.config.reward_timeout
        self.reward_manager: Any = Rewards(self.config, self.input_tokenizer, self.reward_manager)
        for manager in self.reward_manager.managers.values():
            if self._limit and getattr(manager, "compute_score", None):
                manager.compute_score = time_limited(manager.compute_score, self._limit)
        self._started = self._ended = 0
        self._watchdog: asyncio.Task | None = None

    async def compute_score(self, data: Any) -> dict:
        if self._limit and not self._watchdog:
            self._watchdog = asyncio.create_task(self._watch())
            await asyncio.sleep(0)
        self._started += 1
        try:
            return await super().compute_score(data)
        finally:
            self._ended += 1

    async def score_request(self, request: RewardRequest) -> dict:
        return await self.compute_score(request.as_data())

    async def _watch(self) -> None:
        """End this process if no call finishes in time.

        A regular expression or a huge power can hold the interpreter. Then only a new process helps.
        """
        seen = -1
        while True:
            if self._ended > seen or self._ended == self._started:
                faulthandler.dump_traceback_later(self._limit + RESTART_GRACE, exit=True, file=sys.__stderr__ or 2)
            seen = self._ended
            await asyncio.sleep(1)


@contextmanager
def guarded_reward_workers(trainer: Any) -> Iterator[None]:
    """Start our reward workers in place of verl's, around the trainer's set-up.

    verl's manager fixes its worker class and starts the workers in its constructor.
    """
    reward = trainer.config.reward
    count, reward.num_workers = reward.num_workers, 0
    yield
    reward.num_workers = count
    manager = trainer.reward_loop_manager
    manager.stored_config = ray.put(trainer.config)  # a restart needs it, and Ray frees a large argument
    worker = ray.remote(max_restarts=-1, scheduling_strategy="SPREAD")(GuardedRewardWorker)
    manager.reward_loop_workers = [
        worker.options(name=f"reward_loop_worker_{number}").remote(manager.stored_config, manager.reward_router_address)
        for number in range(count)
    ]
