"""Environments that wait, with real libraries: GEM's games, and clients of an HTTP service."""

import asyncio
import itertools
import json
import subprocess
import sys
import urllib.request
from functools import partial

import pytest

from stepwell import EnvTimeoutError, Pool, aio
from tests.support.faults import kill, once
from tests.support.scripts import ROOT, run_python
from tests.support.skipping import needing

GAMES = "GuessTheNumber-v0-random", "Minesweeper-v0-easy", "Mastermind-v0-easy", "Game2048-v0-easy"


def make_game(name):
    import gem

    return gem.make(f"game:{name}")


def played_alone(name, seed):
    """Returns random actions, and the results of a plain loop that takes them."""
    env = make_game(name)
    env.reset(seed=seed)
    actions = [env.sample_random_action() for _ in range(6)]  # These draw from `random` too.
    results = [env.reset(seed=seed)]
    while len(results) <= len(actions) and not any(results[-1][2:4]):
        results.append(env.step(actions[len(results) - 1]))
    return actions[: len(results) - 1], results


@pytest.mark.needs(package="gem")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
@pytest.mark.parametrize("name", GAMES)
async def test_gems_games_give_a_plain_loops_results_through_a_crash(name, tmp_path):
    """They seed `random` and draw from it, 2048 in every step."""

    async def play(seed):
        async with pool.lease() as env:
            results = [await env.reset(seed=seed)]
            return results + [await env.step(action) for action in expected[seed][0]]

    def crashing_once():
        env = make_game(name)
        step, count = env.step, itertools.count(1)

        def step_or_crash(text):
            if next(count) == 2:
                once(tmp_path / "done", kill)(env)
            return step(text)

        env.step = step_or_crash
        return env

    expected = [played_alone(name, seed) for seed in range(12)]
    options = {"threads": True, "workers": 1, "on_failure": "replay"}
    async with aio.Pool([crashing_once] * 16, **options) as pool:
        played = await asyncio.gather(*[play(seed // 4) for seed in range(48)])
        assert pool.statistics().worker_deaths == 1
    assert played == [expected[seed // 4][1] for seed in range(48)]


SERVICE = """
import json, pathlib, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault = pathlib.Path(text)
        if fault.exists():
            fault.unlink()
            time.sleep(1000 * (text == "stall"))
            return self.send_error(500)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(text.upper()).encode())

    def log_message(self, *arguments):
        pass

ThreadingHTTPServer.request_queue_size = 128
server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Judge)
print(server.server_port, flush=True)
server.serve_forever()
"""


class Service:
    """Answers a text in capitals, but fails once for a text that is a file in its folder."""

    def __init__(self, folder):
        self.folder, self.port = folder, 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-c", SERVICE, str(self.port)]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE)
        with self.process.stdout as output:
            self.port = int(output.readline())

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path)
    yield service
    service.stop()


class Judged:
    def __init__(self, url):
        self.url, self.opener = url, urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def reset(self, seed=None):
        self.story = str(seed)
        return self.story, {}

    def step(self, text):
        with self.opener.open(self.url, json.dumps(text).encode()) as answer:
            self.story += " " + json.load(answer)
        return self.story, 1.0, False, False, {}


class AsyncJudged(Judged):
    def __init__(self, url):
        import aiohttp

        self.url, self.session = url, aiohttp.ClientSession(raise_for_status=True)

    async def step(self, text):
        async with self.session.post(self.url, json=text) as answer:
            self.story += " " + json.loads(await answer.read())
        return self.story, 1.0, False, False, {}

    async def close(self):
        await self.session.close()


clients = pytest.mark.parametrize("client", [Judged, needing("aiohttp", AsyncJudged)])


@clients
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # urllib leaves an error's response open.
async def test_leases_ride_out_a_service_that_fails_stalls_and_restarts(client, service):
    async def play(seed):
        async with pool.lease() as env:
            await env.reset(seed=seed)
            for text in ("süß", "fail", "stall"):
                await env.step(text)
            await everyone.wait()
            await is_down.wait()
            return (await env.step("end"))[0]

    async def outage():
        await everyone.wait()
        service.stop()
        is_down.set()
        await asyncio.sleep(0.3)
        await asyncio.to_thread(service.start)

    everyone, is_down = asyncio.Barrier(9), asyncio.Event()
    for fault in ("fail", "stall"):
        (service.folder / fault).touch()
    options = {"on_failure": "replay", "step_timeout": 2, "restart_delay": 0.05, "threads": True}
    async with aio.Pool([partial(client, service.url)] * 8, max_restarts=None, **options) as pool:
        *outcomes, _ = await asyncio.gather(*map(play, range(8)), outage(), return_exceptions=True)
        # An episode can't be replayed while its service is down, and its lease is told so.
        assert {type(it) for it in outcomes} <= {aio.EpisodeLostError, str}
        assert any("could not be replayed" in str(it) for it in outcomes)
        assert pool.statistics().timeouts >= 1
        assert sum(pool.statistics().replays) >= 2
        async with pool.lease() as env:
            await env.reset(seed=3)
            assert (await env.step("again"))[0] == "3 AGAIN"


@clients
def test_a_stalled_request_costs_one_environment(client, service):
    (service.folder / "stall").touch()
    env_fns = [partial(client, service.url)] * 4
    with Pool(env_fns, threads=True, workers=1, step_timeout=2) as pool:
        pool.reset(seed=0)
        pool.send(["a", "stall", "c", "d"])
        assert pool.recv(min_envs=3).obs == ("0 A", "2 C", "3 D")
        with pytest.raises(EnvTimeoutError, match="environment 1 outlasted") as caught:
            pool.recv()
        assert "test_text_envs.py" in str(caught.value)
        assert pool.step(["e"], [0]).obs == ("0 A E",)


CELL = """
import asyncio, stepwell

class Echo:
    async def reset(self, seed=None):
        return "hello", {}

    async def step(self, text):
        return text * 2, 1.0, True, False, {}

pool = await stepwell.aio.Pool([Echo] * 2)
async with pool.lease() as env:
    await env.reset()
    print((await env.step("ab"))[0])
await pool.close()

with stepwell.Pool([lambda: Echo()] * 2, workers=0) as plain:
    print(*plain.reset().obs)
"""


@pytest.mark.needs(package="ipykernel")
def test_it_works_in_a_notebooks_running_loop(tmp_path):
    lines = run_python(ROOT / "tests/support/run_cell.py", CELL, cwd=tmp_path)
    assert lines == ["abab", "hello hello"]
