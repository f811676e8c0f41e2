"""Names the environment in the stack of each call, so that a crash can be blamed on it.

Many environments of a worker are in calls at once, so its status can't say which one crashed. But
`faulthandler` prints the stack of the thread that did, and with it the file name of each frame.
"""

import re
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from stepwell._protocol.deadlines import Stage
from stepwell._util import alarms
from stepwell._worker.envs.instance import Instance

_LABEL = re.compile(r'File "<(\w+) of environment (\d+)>"')


def call(
    function: Callable[..., Any], check: Callable[[], Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function`, then `check`. `labelled` copies this code under other file names."""
    result = function(*args, **kwargs)
    check()
    return result


def labelled(function: Callable[..., Any], env_id: int, stage: Stage) -> Callable[..., Any]:
    """Return `function`, with a frame around it that names the environment and the stage."""
    code = call.__code__.replace(co_filename=f"<{stage} of environment {env_id}>")
    # An error in place of the result would leave an instance unclosed, or hide that it is closed.
    check = bool if stage in (Stage.CONSTRUCTION, Stage.CLOSE) else alarms.check
    return partial(FunctionType(code, {}), function, check)


def call_policy(policy: Callable[..., Any], obs: Any, env_ids: Any, episode_start: Any) -> Any:
    """Call a subworker's policy within a label."""
    return labelled(policy, env_ids[0], Stage.POLICY)(obs, env_ids, episode_start)


class LabelledInstance:
    """An `Instance` whose calls of its environment are labelled."""

    def __init__(self, instance: Instance, env_id: int) -> None:
        self._instance = instance
        self.step = labelled(instance.step, env_id, Stage.STEP)
        self.reset = labelled(instance.reset, env_id, Stage.RESET)
        self.run = labelled(instance.run, env_id, Stage.CALL)
        self.close = labelled(instance.close, env_id, Stage.CLOSE)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)


def is_label(code: CodeType) -> bool:
    return find_label(f'File "{code.co_filename}"') is not None


def find_label(dump: str) -> tuple[int, Stage] | None:
    """Return the environment and stage that a `faulthandler` dump names, if it names one."""
    found = _LABEL.search(dump)
    return (int(found[2]), Stage[found[1].upper()]) if found else None
