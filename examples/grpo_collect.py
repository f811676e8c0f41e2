"""Collects episodes as GRPO does: groups from one seed, of several turns, from an async policy.

The environment waits for a judge and the policy for a model. Sleeps stand in for both services.
"""

import argparse
import asyncio
import random
import statistics

import stepwell.aio

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--groups", type=int, default=256)
parser.add_argument("--group-size", type=int, default=8)
args = parser.parse_args()


class GuessTheNumber:
    """It needs no base class and no spaces."""

    async def reset(self, seed=None):
        self.secret, self.turns = random.Random(seed).randint(1, 16), 0
        return "Guess my number from 1 to 16.", {"task": seed}

    async def step(self, text):
        await asyncio.sleep(random.uniform(0.01, 0.09))
        self.turns, guess = self.turns + 1, int(text.split()[-1])
        hint = "right" if guess == self.secret else "too low" if guess < self.secret else "too high"
        return f"{guess} is {hint}", float(hint == "right"), hint == "right", self.turns == 4, {}


async def policy(messages):
    """Guesses at random among the numbers that the hints allow."""
    await asyncio.sleep(0.02)
    low = max([int(it.split()[0]) + 1 for it in messages if it.endswith("too low")], default=1)
    high = min([int(it.split()[0]) - 1 for it in messages if it.endswith("too high")], default=16)
    return f"I guess {random.randint(low, high)}"


async def episode(pool, seed, tries=3):
    """Returns an episode's messages and its return. One that is lost to a failure is run again."""
    try:
        async with pool.lease() as env:
            obs, _ = await env.reset(seed=seed)
            messages, total, ended = [obs], 0.0, False
            while not ended:
                text = await policy(messages)
                obs, reward, terminated, truncated, _ = await env.step(text)
                messages += [text, obs]
                total, ended = total + reward, terminated or truncated
            return messages, total
    except stepwell.aio.EpisodeLostError:
        if tries == 1:
            raise
        return await episode(pool, seed, tries - 1)


async def group(pool, seed):
    """Returns each episode of one task, with its advantage over the others."""
    episodes = await asyncio.gather(*[episode(pool, seed) for _ in range(args.group_size)])
    returns = [total for _, total in episodes]
    mean, spread = statistics.fmean(returns), statistics.pstdev(returns) or 1.0
    return [(messages, (total - mean) / spread) for messages, total in episodes]


async def main():
    options = {"on_failure": "restart", "step_timeout": 30}
    async with stepwell.aio.Pool([GuessTheNumber] * 256, **options) as pool:
        groups = await asyncio.gather(*[group(pool, seed) for seed in range(args.groups)])
    messages, advantage = max(groups[0], key=lambda it: it[1])
    print(
        f"The best of the first group, with an advantage of {advantage:.2f}:", *messages, sep="\n  "
    )
    useful = sum(any(advantage for _, advantage in each) for each in groups)
    print(f"{sum(map(len, groups))} episodes; {useful} of {len(groups)} groups have a signal")


asyncio.run(main())
