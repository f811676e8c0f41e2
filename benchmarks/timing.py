"""What the scripts need for timing, beyond what the commands have."""

from collections.abc import Callable

from stepwell._tools.environments import resolve
from stepwell._tools.paired import Estimate, paired_ratio, turn_order
from stepwell._tools.workload import Workload


def workload_of(name: str, num_envs: int, **kwargs: object) -> Workload:
    """Try one instance of a named environment in this process, and prepare `num_envs` of them."""
    environment = resolve(name, kwargs)
    return Workload.probe(environment.make, num_envs, env_id=environment.env_id, env_kwargs=kwargs)


def compare(a: Callable[[], float], b: Callable[[], float], *, rounds: int = 15) -> Estimate:
    """Estimate `a() / b()`, where each call takes one short measurement.

    Each side is first called once to warm up. An interval that excludes 1 shows a difference.
    """
    a()
    b()
    from_a: list[float] = []
    from_b: list[float] = []
    for round_index in range(rounds):
        for trial, samples in turn_order([(a, from_a), (b, from_b)], round_index):
            samples.append(trial())
    return paired_ratio(from_a, from_b)
