"""Runs the commands of one environment, on a table that nothing else reads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

from stepwell._backends import wire
from stepwell._protocol.commands import Attach, Close, PolicySource, WritesRows
from stepwell._protocol.config import WorkerSpec
from stepwell._protocol.deadlines import Stage
from stepwell._protocol.exchange import PARTIAL_REPLY, REPLY, Item
from stepwell._protocol.payloads import ByReference, Payload
from stepwell._protocol.replies import Failure, Reply
from stepwell._protocol.status import ACTIVITY, IDLE, REQUEST, STOP_ROLLOUTS, Status
from stepwell._worker.envs.carry.files import Outputs
from stepwell._worker.envs.exits import Interrupted, as_exit_error
from stepwell._worker.envs.global_generators import GlobalGenerators
from stepwell._worker.envs.instance import Instance
from stepwell._worker.worker import Worker, WorkerHost


class Codec(NamedTuple):
    """The four conversions between values and the messages that stand for them."""

    encode_command: Callable[[Any], Any]
    decode_command: Callable[[Any], Any]
    encode_reply: Callable[[Reply], Any]
    decode_reply: Callable[[Any], Reply]


def _same(value: Any) -> Any:
    return value


def _encode_command(command: Any) -> Any:
    """Keep a policy apart from the bytes, so that it travels once for all of an exchange."""
    if type(source := getattr(command, "source", None)) is not PolicySource:
        return wire.encode_command(command)
    without = replace(command, source=replace(source, policy=ByReference(None)))
    return wire.encode_command(without), source.policy


def _decode_command(message: Any) -> Any:
    if type(message) is not tuple:
        return wire.decode_command(message)
    command = wire.decode_command(message[0])
    return replace(command, source=replace(command.source, policy=message[1]))


_WRITES_ROWS = frozenset(get_args(WritesRows))

AS_BYTES = Codec(_encode_command, _decode_command, wire.encode_reply, wire.decode_reply)
AS_THEY_ARE = Codec(_same, _same, _same, _same)


class _Status(Status):
    """A status that refuses every further call but `close`, once its subworker is abandoned."""

    def __init__(self, sleep: Callable[[float], None]) -> None:
        super().__init__()
        self.clear()
        self.sleep = sleep
        self.is_abandoned = False

    def begin(self, row: int, stage: Stage) -> None:
        if self.is_abandoned and stage is not Stage.CLOSE:
            raise Interrupted
        super().begin(row, stage)


class Subworker:
    """A `Worker` for one environment, with a table of its own whose bytes go with each reply.

    The pool drops the replies of one that it has abandoned, so a call that returns late can't reach
    a batch. Its environment is closed when that call returns.
    """

    def __init__(
        self,
        key: int,
        spec: WorkerSpec,
        build: Callable[[Status, int, Payload, int, Outputs], Instance],
        sleep: Callable[[float], None],
        codec: Codec,
        send: Callable[[Item], None],
        streams: GlobalGenerators | None,
    ) -> None:
        self.key, self.env_id = key, spec.block.start
        self.status = _Status(sleep)
        self._codec, self._send = codec, send
        self._table = bytearray()
        host = WorkerHost(
            self.status,
            partial(build, self.status),
            memoryview,
            streams,
            answer_partly=self._answer_partly,
        )
        self._worker = Worker(spec, host)

    def serve(self, next_message: Callable[[], Any]) -> None:
        """Answer messages until `Close`. `None` in place of one closes without an answer."""
        words, codec = self.status.words, self._codec
        while (message := next_message()) is not None and not self.status.is_abandoned:
            words[REQUEST] += 1
            command = None
            try:
                command = message if type(message) is Attach else codec.decode_command(message)
                if type(command) is Attach:
                    self._table = command.handle
                reply = self._worker.handle(command)
            except Interrupted as interruption:
                # Its frames refer to it and to the environment, which the cycle would keep.
                reply = interruption.__traceback__ = interruption.__context__ = None
            except BaseException as raised:
                # Nothing above a subworker could catch even a KeyboardInterrupt.
                error = raised if isinstance(raised, Exception) else as_exit_error(raised)
                reply = Reply(None, [Failure(None, None, error)])
            words[ACTIVITY] = IDLE
            has_rows = type(command) in _WRITES_ROWS and not (reply and reply.is_paused)
            table = bytes(self._table) if has_rows else None
            encoded = codec.encode_reply(reply) if reply else b""
            self._send((REPLY, self.key, words[REQUEST], (encoded, None, table)))
            if type(command) is Close:
                return
        self._worker.handle(Close())

    def stop_rollouts(self) -> None:
        self.status.words[STOP_ROLLOUTS] = True

    def abandon(self) -> None:
        self.status.is_abandoned = True
        self.stop_rollouts()

    def _answer_partly(self, reply: Reply) -> int:
        message = self._codec.encode_reply(reply)
        self._send((PARTIAL_REPLY, self.key, self.status.words[REQUEST], message))
        return len(message)
