"""Runs an instance on another thread or in another process, to work while its block steps."""

from collections.abc import Callable
from typing import Any, Protocol

from stepwell._protocol.commands import Close, InstanceCall
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.payloads import Payload
from stepwell._protocol.replies import Description
from stepwell._protocol.settings import Setting
from stepwell._protocol.state import GeneratorState
from stepwell._protocol.status import Status
from stepwell._worker.envs.instance import Instance, bring_up_to_date


class InstanceClient(Protocol):
    """Carries one call at a time to an `InstanceServer`."""

    def start(self, call: InstanceCall) -> None:
        """Send a call without waiting for its result."""

    def ready(self) -> bool:
        """Return whether `result` would return, or raise, at once."""

    def result(self) -> Any:
        """Wait for the call that was started last, and return its result."""

    def call(self, call: InstanceCall) -> Any:
        """Start a call, and return its result."""

    def close(self) -> None:
        """Close the instance, in bounded time, and free what it ran on."""


class RemoteInstance:
    """Forwards each call of `Instance` to a server, which builds the environment on the first."""

    def __init__(self, client: InstanceClient) -> None:
        self._start, self._call = client.start, client.call
        self.ready, self.result, self.close = client.ready, client.result, client.close

    def start_building(self) -> None:
        """Begin to build the environment. `result` then returns its `Description`."""
        self._start(InstanceCall("describe"))

    def start_reset(self, settings: list[Setting], seed: int, options: Payload | None) -> None:
        """Begin to apply the settings and reset. Until `result` is taken, call nothing else."""
        self._start(InstanceCall("prepare", (settings, seed, options)))

    def step(self, action: Any) -> Any:
        return self._call(InstanceCall("step", (action,)))

    def describe(self) -> Description:
        description: Description = self._call(InstanceCall("describe"))
        return description

    def reset(self, seed: int | None, options: Payload | None) -> tuple[Any, Any]:
        observation, info = self._call(InstanceCall("reset", (seed, options)))
        return observation, info

    def run(self, function: Callable[[Any, Any], Any], argument: Payload) -> Any:
        return self._call(InstanceCall("run", (function, argument)))

    def carry(self, function: Callable[..., Any], request: Any) -> Any:
        return self._call(InstanceCall("carry", (function, request)))

    def apply(self, setting: Setting) -> Any:
        return self._call(InstanceCall("apply", (setting,)))

    def generator_state(self) -> GeneratorState:
        state: GeneratorState = self._call(InstanceCall("generator_state"))
        return state

    def set_generator_state(self, state: GeneratorState, seed: int | None = None) -> None:
        self._call(InstanceCall("set_generator_state", (state, seed)))


_STAGES = {"step": Stage.STEP, "reset": Stage.RESET}


class InstanceServer:
    """Runs a `RemoteInstance`'s calls on the real instance."""

    def __init__(self, build: Callable[[], Instance], status: Status) -> None:
        self._build = build
        self._begin = status.begin
        self._instance: Instance | None = None

    def handle(self, command: InstanceCall | Close) -> Any:
        """Run one command and return its result. The first call builds the instance."""
        if isinstance(command, Close):
            if self._instance is not None:
                self._begin(0, Stage.CLOSE)
                self._instance.close()
            return None
        if self._instance is None:
            self._begin(0, Stage.CONSTRUCTION)
            self._instance = self._build()
        method, arguments = command.method, command.arguments
        if method == "prepare":
            self._begin(0, Stage.RESET)
            bring_up_to_date(self._instance, arguments[0])
            method, arguments = "reset", arguments[1:]
        self._begin(0, _STAGES.get(method, Stage.CALL))
        return getattr(self._instance, method)(*arguments)
