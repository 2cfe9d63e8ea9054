"""Keeps the results of a step in which a call failed from leaving the engine.

A failure is recorded before the GPU goes past the call. So once a step's results are on the host,
`Caller.check` knows of any failure that they depend on.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.logger import init_logger
from vllm.v1.outputs import AsyncModelRunnerOutput

from .._errors import Error
from .caller import Caller

_logger = init_logger("vllm.expertd")  # vLLM prints only the loggers under its own name.


def guard_steps(runner: Any, caller: Caller) -> None:
    """`runner` is either of vLLM's model runners. Some executors call it, and not the worker."""
    if not get_pp_group().is_last_rank:
        runner.execute_model = _guard_activations(runner.execute_model, caller, runner.device)
        return
    for name in ("execute_model", "sample_tokens", "pool"):
        if hasattr(runner, name):
            setattr(runner, name, _guard_results(getattr(runner, name), caller))


def wait_and_check(caller: Caller, device: torch.device) -> None:
    try:
        if device.type != "cpu":
            torch.accelerator.current_stream(device).synchronize()
    finally:
        caller.check()


def _checked(caller: Caller, function: Callable[[], Any]) -> Any:
    try:
        return function()
    finally:
        caller.check()  # Also if it raised, since a failed call may be the reason.


def _guard_results(step: Callable[..., Any], caller: Caller) -> Callable[..., Any]:
    @functools.wraps(step)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        caller.check()
        output = _checked(caller, lambda: step(*args, **kwargs))
        pending = isinstance(output, AsyncModelRunnerOutput)
        return _CheckedOutput(output, caller) if pending else output

    return guarded


class _CheckedOutput(AsyncModelRunnerOutput):  # type: ignore[misc]
    """Results that are still on their way to the host."""

    def __init__(self, output: Any, caller: Caller) -> None:
        self._output = output
        self._caller = caller

    def get_output(self) -> Any:
        return _checked(self._caller, self._output.get_output)

    def get_kv_connector_output(self) -> None:
        """vLLM asks for it only after a failure, and would report it in place of the cause."""


def _guard_activations(
    step: Callable[..., Any], caller: Caller, device: torch.device
) -> Callable[..., Any]:
    """For a pipeline stage before the last, whose results go to the next stage."""

    @functools.wraps(step)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        try:
            wait_and_check(caller, device)
        except Error as error:
            # The engine ignores an exception from this stage, but stops when a worker exits.
            _logger.error("A call to expertd failed: %s", error)
            raise SystemExit(1) from error
        return output

    return guarded
