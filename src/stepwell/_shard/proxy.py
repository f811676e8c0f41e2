"""An instance on another thread or in another process, which can work while its shard goes on."""

from collections.abc import Callable
from typing import Any, Protocol

from stepwell._shard.instance import Instance, bring_up_to_date
from stepwell._shard.messages import Description, GeneratorState, Parcel, Request
from stepwell._shard.progress import Progress
from stepwell._shard.settings import Setting
from stepwell._supervisor.deadlines import Stage


class Channel(Protocol):
    """Carries one request at a time to a `Tenant`."""

    def send(self, request: Request) -> None: ...

    def ready(self) -> bool:
        """Whether `receive` would return, or raise, at once."""

    def receive(self) -> Any: ...

    def ask(self, request: Request) -> Any:
        """`send`, then `receive`."""

    def close(self) -> None:
        """Closes the instance, in bounded time, and frees what it ran on."""


class Proxy:
    """The shard's end. It is an `Instance`, whose construction happens with its first request."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._ask = channel.ask
        self.ready = channel.ready
        self.result = channel.receive

    def start_building(self) -> None:
        self._channel.send(("describe",))

    def start_reset(self, settings: list[Setting], seed: int, options: Parcel | None) -> None:
        """Applies the settings and resets. Until `result` is taken, ask nothing else."""
        self._channel.send(("prepare", settings, seed, options))

    def step(self, action: Any) -> Any:
        return self._ask(("step", action))

    def describe(self) -> Description:
        description: Description = self._ask(("describe",))
        return description

    def reset(self, seed: int | None, options: Parcel | None) -> tuple[Any, Any]:
        observation, info = self._ask(("reset", seed, options))
        return observation, info

    def call(self, name: str, arguments: Parcel) -> Any:
        return self._ask(("call", name, arguments))

    def run(self, function: Parcel) -> Any:
        return self._ask(("run", function))

    def get_attr(self, name: str) -> Any:
        return self._ask(("get_attr", name))

    def apply(self, setting: Setting) -> Any:
        return self._ask(("apply", setting))

    def generator_state(self) -> GeneratorState:
        state: GeneratorState = self._ask(("generator_state",))
        return state

    def set_generator_state(self, state: GeneratorState) -> None:
        self._ask(("set_generator_state", state))

    def close(self) -> None:
        self._channel.close()


_STAGES = {"step": Stage.STEP, "reset": Stage.RESET, "close": Stage.CLOSE}


class Tenant:
    """The instance's end."""

    def __init__(self, build: Callable[[], Instance], progress: Progress) -> None:
        self._build = build
        self._begin = progress.begin
        self._instance: Instance | None = None

    def __call__(self, request: Request) -> Any:
        method, *arguments = request
        if self._instance is None:
            if method == "close":
                return None
            self._begin(0, Stage.CONSTRUCTION)
            self._instance = self._build()
        if method == "prepare":
            settings, *arguments = arguments
            self._begin(0, Stage.RESET)
            bring_up_to_date(self._instance, settings)
            method = "reset"
        self._begin(0, _STAGES.get(method, Stage.CALL))
        return getattr(self._instance, method)(*arguments)
