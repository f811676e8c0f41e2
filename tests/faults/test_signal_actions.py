"""A pool leaves signals as the program has set them up, and knows a handler from an environment."""

import signal
import sys

import pytest
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import stepwell
from tests.support.envs import T, counters, noop, wait_for, when
from tests.support.scripts import run_python
from tests.support.signals import handling, signal_caller

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

SCRIPT = """
import ctypes, faulthandler, os, signal, tempfile, threading, time
import gymnasium, stepwell

def read_outlasts(number):
    reader, writer = os.pipe()
    def disturb():
        for _ in range(10):
            signal.pthread_kill(threading.main_thread().ident, number)
            time.sleep(0.005)
        os.write(writer, b"x")
    (thread := threading.Thread(target=disturb)).start()
    count = ctypes.CDLL(None).read(reader, ctypes.create_string_buffer(1), 1)
    thread.join()
    return count == 1

def dumps_at_ctrl_c():
    size = os.fstat(dump.fileno()).st_size
    signal.raise_signal(signal.SIGINT)
    return os.fstat(dump.fileno()).st_size > size

def make():
    if os.getpid() == caller:
        signal.siginterrupt(signal.SIGHUP, False)
    return gymnasium.make("CartPole-v1")

caller, dump = os.getpid(), tempfile.TemporaryFile()
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in signal.SIGHUP, signal.SIGUSR2:
    signal.signal(number, lambda number, frame: None)
for workers in 1, 0:
    with stepwell.Pool([make], workers=workers) as pool:
        pool.reset()
        signal.siginterrupt(signal.SIGUSR2, False)
        faulthandler.register(signal.SIGINT, dump)
        for _ in range(2):
            pool.step([0])
            assert dumps_at_ctrl_c() and read_outlasts(signal.SIGUSR2)
        faulthandler.unregister(signal.SIGINT)
        pool.step([0])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        try:
            dumps_at_ctrl_c()
        except KeyboardInterrupt:
            print("interrupted")
assert read_outlasts(signal.SIGHUP)
"""


@pytest.mark.parametrize("pure_python", ["0", "1"])
def test_restarting_and_native_handlers_are_kept(pure_python, tmp_path):
    variables = {"STEPWELL_PURE_PYTHON": pure_python}
    assert run_python("-c", SCRIPT, cwd=tmp_path, variables=variables) == ["interrupted"] * 2


def leave(number, frame):
    del number, frame
    sys.exit(9)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
@pytest.mark.parametrize("hook", ["on_init", "on_step"])
def test_without_workers_a_handlers_exit_is_no_failure(hook, number):
    def run():
        with stepwell.Pool(env_fns, workers=0, on_failure="restart") as pool:
            pool.reset()
            pool.step(noop(1))

    env_fns = counters(1, **{hook: lambda env: signal.raise_signal(number)})
    with handling(number, leave), pytest.raises(SystemExit):
        run()


@pytest.mark.parametrize("saves_in", ["handler", "finally", "flight", "between steps"])
def test_episode_statistics_are_right_after_a_save_within_a_step(saves_in, tmp_path):
    gate, send, states = tmp_path / "gate", signal_caller(signal.SIGUSR2), []

    def build(**hooks):
        options = {"journal": True, "carry": "episode"}
        env_fns = counters(1, 5, **hooks)
        return RecordEpisodeStatistics(stepwell.AsyncVectorEnv(env_fns, **options))

    def save(number=None, frame=None):
        states.append(stepwell.state_dict(envs))

    def handler(number, frame):
        gate.touch()
        {"handler": save, "finally": sys.exit}.get(saves_in, bool)()

    envs = build(on_step=when(lambda env: (send(env), wait_for(gate)(env)), t=2, episode=1))
    other = build()
    with handling(signal.SIGUSR2, handler):
        envs.reset()
        for _ in range(7):
            envs.step(noop(1))
        try:
            (envs.env.step_async if saves_in == "flight" else envs.step)(noop(1))
        except SystemExit:
            save()
        states or save()
    obs = stepwell.load_state_dict(other, states[0])
    assert (obs[0, T], other.episode_count) == (2 * (saves_in == "between steps"), 1)
    for _ in range(5 - int(obs[0, T])):
        *_, infos = other.step(noop(1))
    assert (infos["episode"]["l"][0], infos["episode"]["r"][0]) == (5, 5)
    envs.close()
    other.close()
