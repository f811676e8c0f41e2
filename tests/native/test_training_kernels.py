"""The kernels of training in C, for each instruction set, against their twins in NumPy."""

import copy
import os
import sys
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import stepwell
from stepwell._training import kernels
from stepwell._training.kernels import (
    distributions,
    losses,
    network,
    normalizing,
    off_policy,
    optimizer,
    steps,
    watch,
)
from stepwell._training.kernels.network import Activation, Layer
from stepwell._training.kernels.optimizer import Rates, Trained

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
IN_C = kernels.extension
ODD = [0.0, -0.0, 1e-42, -1e-30, 1e-8, 0.3, -0.7, 9.5, -20, 86, -89, 1e10, -1e30, np.inf, -np.inf]
ODD = np.array([*ODD, np.nan], np.float32)


@pytest.fixture(params=IN_C.instruction_sets() if IN_C else ["twin"])
def _each_instruction_set(request):
    if IN_C:
        IN_C.use_instruction_set(request.param)
    yield
    if IN_C:
        IN_C.use_instruction_set(IN_C.instruction_sets()[-1])


each_instruction_set = pytest.mark.usefixtures("_each_instruction_set")


def floats(chance, *shape, scale=1.0):
    return (chance.standard_normal(shape) * scale).astype(np.float32)


def with_odd_values(chance, array):
    array.flat[chance.integers(array.size, size=2)] = chance.choice(ODD, 2)
    return array


def layers(chance, sizes, activation):
    return tuple(
        Layer(
            *(floats(chance, outputs, inputs, scale=inputs**-0.5), floats(chance, outputs)),
            *(Activation(activation * (depth < len(sizes) - 2)), 0.3),
            *(floats(chance, outputs, inputs), floats(chance, outputs)),
        )
        for depth, (inputs, outputs) in enumerate(pairwise(sizes))
    )


def some_networks(chance, activation):
    widths = [1, 2, 3, 5, 8, 15, 16, 17, 31, 33, 50, 67]
    inputs = int(chance.choice(widths))
    sizes = [[inputs, *chance.choice(widths, chance.integers(1, 4)).tolist()] for _ in range(2)]
    rows = int(chance.choice([1, 2, 7, 16, 17, 33, 70]))
    return tuple(layers(chance, it, activation) for it in sizes), floats(chance, rows, inputs)


def both_passes(module, networks, inputs, threads=1, memory=None):
    memory = module.reserve(networks, len(inputs) + 3) if memory is None else memory
    outputs = module.forward(networks, inputs, memory, threads)
    module.backward(networks, tuple(map(np.cos, outputs)), memory, threads)
    gradients = [array.copy() for each in networks for layer in each for array in layer[4:]]
    return [*module.forward(networks, inputs, None, threads), *outputs, *gradients]


def assert_agree(actual, expected, rtol=1e-5, atol=1e-5):
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_agree(*pair, rtol, atol)
    elif expected is None:
        assert actual is None
    else:
        assert (type(actual), np.shape(actual)) == (type(expected), np.shape(expected))
        assert np.result_type(actual) == np.result_type(expected)
        np.testing.assert_allclose(actual, expected, rtol, atol)


def test_they_are_compiled_wherever_the_engine_is():
    assert bool(IN_C) == kernels.accelerated == stepwell.accelerated


@each_instruction_set
@pytest.mark.parametrize("activation", Activation, ids=lambda it: it.name)
def test_the_passes_agree_on_odd_sizes(activation):
    chance = np.random.default_rng(activation)
    for _ in range(12):
        networks, inputs = some_networks(chance, activation)
        expected = both_passes(network, copy.deepcopy(networks), inputs)
        assert_agree(both_passes(kernels, networks, inputs), expected, 1e-4, 1e-4)


@each_instruction_set
@pytest.mark.parametrize("activation", Activation, ids=lambda it: it.name)
def test_an_activation_is_exact_from_tiny_to_huge_and_passes_a_nan_on(activation):
    sizes = np.geomspace(1e-12, 80, 500, dtype=np.float32)
    x = np.concatenate([sizes, -sizes, ODD])[:, None]
    one, zero = np.ones((1, 1), np.float32), np.zeros(1, np.float32)
    networks = ((Layer(one, zero, activation, 0.3),),)
    expected = network.forward(networks, x)
    assert_agree(kernels.forward(networks, x), expected, 1e-6, 1e-36)
    assert_agree(
        kernels.forward(networks, x, kernels.reserve(networks, len(x))), expected, 1e-6, 1e-36
    )


@each_instruction_set
@pytest.mark.parametrize("activation", Activation, ids=lambda it: it.name)
def test_the_passes_agree_on_huge_and_non_finite_inputs(activation):
    for odd in ODD:
        networks = (layers(np.random.default_rng(0), [1, 5, 2], activation),)
        inputs = np.array([[0.5], [odd], [-1]], np.float32)
        results = []
        for module in kernels, network:
            memory = module.reserve(networks, 3)
            (outputs,) = module.forward(networks, inputs, memory)
            module.backward(networks, (np.ones_like(outputs),), memory)
            results.append([outputs, *copy.deepcopy([it[4:] for it in networks[0]])])
        assert_agree(*results, 1e-4, 1e-4 * min(max(1, abs(odd)), 100))


@each_instruction_set
def test_no_bit_depends_on_the_threads_or_on_the_other_rows():
    chance = np.random.default_rng(0)
    for activation in Activation:
        networks, inputs = some_networks(chance, activation)
        alone = both_passes(kernels, networks, inputs)
        for threads in 2, 3, 40:
            assert_agree(both_passes(kernels, networks, inputs, threads), alone, 0, 0)
        for size in 1, 3:
            parts = [inputs[at : at + size] for at in range(0, len(inputs), size)]
            outputs = np.concatenate([kernels.forward(networks, it)[0] for it in parts])
            assert_agree(outputs, alone[0], 0, 0)


@each_instruction_set
def test_no_bit_depends_on_what_other_networks_left_in_the_memory():
    chance = np.random.default_rng(0)
    others = (layers(chance, [70, 70, 70, 70], Activation.TANH),) * 3
    memory = kernels.reserve(others, 99)
    for activation in Activation:
        kernels.forward(others, np.full((99, 70), np.nan, np.float32), memory)
        networks, inputs = some_networks(chance, activation)
        expected = both_passes(kernels, networks, inputs)
        assert_agree(both_passes(kernels, networks, inputs, memory=memory), expected, 0, 0)


def test_threads_of_python_may_compute_side_by_side():
    def work(seed):
        chance = np.random.default_rng(seed)
        networks = (layers(chance, [200, 300, 9], Activation.TANH),)
        return both_passes(kernels, networks, floats(chance, 200, 200), 2)

    with ThreadPoolExecutor(3) as threads:
        assert_agree(list(threads.map(work, [0] * 6)), [work(0)] * 6, 0, 0)


def test_a_fork_starts_helpers_of_its_own():
    networks, inputs = some_networks(np.random.default_rng(3), Activation.TANH)
    expected = both_passes(kernels, networks, inputs, 2)
    if (child := os.fork()) == 0:
        threading.Timer(60, os._exit, [2]).start()
        os._exit(not all(map(np.array_equal, both_passes(kernels, networks, inputs, 2), expected)))
    assert os.waitpid(child, 0)[1] == 0


@each_instruction_set
@pytest.mark.parametrize("activation", Activation, ids=lambda it: it.name)
def test_the_gradients_of_inputs_agree_whichever_layers_learn(activation):
    chance = np.random.default_rng(activation)

    def varied(layer):
        none = dict.fromkeys(Layer._fields[4:] * (chance.random() < 0.5))
        return layer._replace(activation=activation, **none)

    for _ in range(12):
        networks, inputs = some_networks(chance, activation)
        networks = tuple(tuple(map(varied, it)) for it in networks * 3)
        last, results = int(chance.integers(inputs.shape[1])) + 1, []
        for module, threads in (network, 1), (kernels, 1), (kernels, 3):
            own = tuple(map(copy.deepcopy, networks))
            memory = module.reserve(own, len(inputs))
            gradients = tuple(map(np.cos, module.forward(own, inputs, memory, threads)))
            of_inputs = module.backward(own, gradients, memory, threads, last)
            results.append([of_inputs, [layer[4:] for each in own for layer in each]])
            kernels.rest_threads()
        assert [it.shape for it in of_inputs] == [(len(inputs), last)] * 6
        assert_agree(results[1], results[0], 1e-4, 1e-4)
        assert_agree(results[2], results[1], 0, 0)


@each_instruction_set
@pytest.mark.parametrize("share", [0, 0.005, 1])
def test_blending_agrees(share):
    chance = np.random.default_rng(0)
    sizes = 1, 7, 8193, 20_001
    pairs = tuple(tuple(with_odd_values(chance, floats(chance, 2, it))) for it in sizes)
    each = [copy.deepcopy(pairs) for _ in range(3)]
    optimizer.blend(each[0], share)
    kernels.blend(each[1], share)
    kernels.blend(each[2], share, 3)
    assert_agree(each[1], each[0], 1e-6, 1e-6)
    assert_agree(each[2], each[1], 0, 0)


def some_trained(chance, is_adam, scale):
    return tuple(
        Trained(
            *(floats(chance, size), floats(chance, size, scale=scale)),
            floats(chance, size, scale=0.1) if is_adam else None,
            *(floats(chance, size) ** 2, np.array([count], np.float32)),
        )
        for size, count in [(1, 0), (7, 0), (33, 4), (8193, 4), (20_001, 70_000)]
    )


@each_instruction_set
@pytest.mark.parametrize("is_adam", [True, False], ids=["Adam", "RMSprop"])
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-4, 1, 1e25, np.inf, np.nan])
def test_a_step_of_the_optimiser_agrees(is_adam, scale):
    others = [Rates(0.1, 0.5, 0.99, 1e-8, 0.1, it) for it in (np.inf, None)]
    for rates in Rates(0.01, 0.9, 0.999, 1e-5, 0, 0.5), *others:
        each = [some_trained(np.random.default_rng(0), is_adam, scale) for _ in range(3)]
        optimizer.descend(each[0], rates)
        kernels.descend(each[1], rates)
        kernels.descend(each[2], rates, 3)
        assert_agree(each[1], each[0], 1e-4, 1e-6)
        assert_agree(each[2], each[1], 0, 0)


def compare(module, name, *arguments):
    expected = getattr(module, name)(*arguments)
    assert_agree(getattr(kernels, name)(*arguments), expected, 1e-4, 1e-4)
    return expected


@pytest.mark.parametrize("is_odd", [False, True])
def test_gaussians_agree(is_odd):
    chance = np.random.default_rng(0)
    for _ in range(60):
        rows, size = chance.integers(1, 6, 2)
        means, noise, actions = floats(chance, 3, rows, size)
        log_std = floats(chance, chance.choice([1, rows]), size)
        if is_odd:
            with_odd_values(chance, means)
            log_std[0, 0] = chance.choice([-200, -20, 30, 200, np.nan])
        for drawn in None, *[noise] * (not is_odd):
            compare(distributions, "gaussian_sample", means, log_std, drawn)
        compare(distributions, "gaussian_evaluate", means, log_std, actions)
        weights = abs(floats(chance, rows))
        compare(distributions, "gaussian_gradients", means, log_std, actions, weights, 0.1)

        features, std = floats(chance, rows, 7), floats(chance, 7, chance.choice([1, size]))
        for matrices in None, floats(chance, 7, size), floats(chance, rows, 7, size):
            compare(distributions, "state_dependent", means, features, std, matrices, 1e-6)


@pytest.mark.parametrize("is_odd", [False, True])
@pytest.mark.parametrize("is_masked", [False, True])
def test_categoricals_agree(is_odd, is_masked):
    chance = np.random.default_rng(0)
    for _ in range(60):
        rows, sizes = chance.integers(1, 6), chance.integers(1, 6, chance.integers(1, 4))
        edges = np.cumsum([0, *sizes], dtype=np.int64)
        logits = floats(chance, rows, edges[-1], scale=3)
        logits = with_odd_values(chance, logits) if is_odd else logits
        masks = chance.random(logits.shape) < 0.6 if is_masked else None
        for noise in None, chance.exponential(size=logits.shape).astype(np.float32):
            compare(distributions, "categorical_sample", logits, edges, masks, noise)
        choices = compare(distributions, "softmax", logits, edges, masks)
        actions = chance.integers(sizes, size=(rows, len(sizes)))
        compare(distributions, "categorical_evaluate", choices, actions)
        compare(distributions, "categorical_gradients", choices, actions, floats(chance, rows), 0.1)


@pytest.mark.parametrize("module", [distributions, kernels], ids=["twin", "fastest"])
@pytest.mark.parametrize("action", [-1, 2, 1 << 40])
def test_an_action_outside_its_space_is_refused(module, action):
    choices = module.softmax(np.zeros((1, 5), np.float32), np.array([0, 2, 5]), None)
    with pytest.raises(ValueError, match="outside its space"):
        module.categorical_evaluate(choices, np.array([[action, 0]]))


@pytest.mark.parametrize("is_odd", [False, True])
def test_the_losses_agree(is_odd):
    chance = np.random.default_rng(0)
    for _ in range(60):
        rows = int(chance.choice([1, 2, 5, 33]))
        targets, (log_probs, entropies, values) = floats(chance, rows, 4), floats(chance, 3, rows)
        if is_odd:
            for array in log_probs, values:
                array[0] = chance.choice([-200, 200, -np.inf, np.inf, np.nan])
        for clip in None, 0.5:
            for normalizes in False, True:
                compare(losses, "policy_loss", log_probs, entropies, targets, normalizes, clip)
            compare(losses, "value_loss", values[:, None], targets, clip, 0.7)
        rewards, values = floats(chance, 2, rows, 3)
        starts = (chance.random((rows + 1, 3)) < 0.2).astype(np.float32)
        rewards[0, 0] = chance.choice(ODD) if is_odd else 1
        last = floats(chance, 3, 1)
        compare(losses, "advantages", rewards, values, starts[:-1], last, starts[-1], 0.9, 0.8)


@pytest.mark.parametrize("is_odd", [False, True])
def test_the_off_policy_losses_agree(is_odd):
    chance = np.random.default_rng(0)
    for _ in range(60):
        rows, count = int(chance.choice([1, 2, 5, 33])), chance.integers(1, 4)
        values, next_values = floats(chance, 2, count, rows, 1, scale=2).round()  # Some tie.
        rewards, discounts, penalties = floats(chance, 3, rows)
        if is_odd:
            for array in values, next_values:
                array.flat[chance.integers(array.size)] = chance.choice([-np.inf, np.inf, np.nan])
        compare(off_policy, "actor_loss", tuple(values))
        for it in None, penalties:
            arguments = tuple(values), tuple(next_values), it, rewards, discounts
            compare(off_policy, "critic_loss", *arguments, 0.5)
        values, next_values = (it[..., 0].T.copy() for it in (values, next_values))
        actions = chance.integers(count, size=(rows, 1))
        compare(off_policy, "q_loss", values, actions, next_values, rewards, discounts)


@pytest.mark.parametrize("module", [off_policy, kernels], ids=["twin", "fastest"])
@pytest.mark.parametrize("action", [-1, 2, 1 << 40])
def test_an_action_outside_the_q_values_is_refused(module, action):
    values = np.zeros((2, 2), np.float32)
    with pytest.raises(ValueError, match="outside its space"):
        module.q_loss(values, np.array([0, action]), values, PAIR, PAIR)


@pytest.mark.parametrize("is_odd", [False, True])
def test_squashed_gaussians_agree(is_odd):
    chance = np.random.default_rng(0)
    for _ in range(60):
        rows, size = chance.integers(1, 6, 2)
        outputs, (noise, of_actions) = floats(chance, rows, 2 * size), floats(chance, 2, rows, size)
        outputs = with_odd_values(chance, outputs) if is_odd else outputs
        compare(steps, "has_nan", outputs)
        compare(off_policy, "joined", outputs, noise)
        for drawn in None, noise:
            sample = compare(off_policy, "squashed_sample", outputs, drawn, -1, 0.1, 1e-6)
        compare(off_policy, "squashed_gradients", outputs, sample, of_actions, 0.3, 1e-6)


def test_an_action_near_its_limit_is_rounded_as_in_the_twin():
    means = np.linspace(-10, 10, 2001, dtype=np.float32)
    arguments = np.stack([means, 0 * means], 1), None, -20, 2, 1e-6
    actual, expected = kernels.squashed_sample(*arguments), off_policy.squashed_sample(*arguments)
    assert_agree(actual[0], expected[0], 0, 0)
    assert_agree(actual[1], expected[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, ">f4"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 2)])
def test_transitions_agree(dtype, shape):
    chance = np.random.default_rng(0)
    obs, next_obs = chance.integers(99, size=(2, 5, 3, *shape)).astype(dtype)
    actions, rewards = chance.integers(9, size=(5, 3, 1)), floats(chance, 5, 3)
    dones, timeouts = chance.integers(2, size=(2, 5, 3)).astype(np.float32)
    arrays = obs, actions, next_obs, rewards, dones, timeouts
    compare(off_policy, "transitions", chance.integers(15, size=40), *arrays, 0.9)
    with pytest.raises(IndexError):
        kernels.transitions(np.array([15]), *arrays, 0.9)
    with pytest.raises(IndexError):
        kernels.transitions(np.array([14]), obs[:4], *arrays[1:], 0.9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, ">f4"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 2)])
def test_normalizing_agrees(dtype, shape):
    chance = np.random.default_rng(0)
    for rows in 1, 2, 9:
        values = abs(chance.normal(size=(2 * rows, *shape)) * 9).astype(dtype)[::2]
        if rows == 9 and values.dtype.kind == "f":
            with_odd_values(chance, values)
        mean, variance = chance.normal(size=shape), np.exp(chance.normal(size=shape))
        mean, variance = compare(normalizing, "merged_moments", values, mean, variance, 2.5)
        compare(normalizing, "normalized", values, mean, variance, 1e-8, 1.5)


def test_clipping_agrees():
    low, high = np.array([[-1, 0], [2, 0]], np.float32)
    compare(steps, "clipped", ODD.reshape(-1, 2), low, high)


@pytest.mark.parametrize("module", [steps, kernels], ids=["twin", "fastest"])
def test_a_step_is_stored_in_the_type_and_shape_of_each_column(module):
    values = [
        np.array([True, False]),
        np.array([[1.5], [2]], np.float32),
        np.arange(4)[::2],
        [3, 4],
    ]
    columns = [np.zeros((3, 2), np.float32) for _ in values]
    nested = {"a": np.zeros((3, 2, 1), np.int8)}
    pairs = [it for pair in zip(columns, values, strict=True) for it in pair]
    module.store_step(1, *pairs, nested, {"a": np.array([5, 6]), "b": None})
    assert [it[1].tolist() for it in columns] == [[1, 0], [1.5, 2], [0, 2], [3, 4]]
    assert nested["a"].ravel().tolist() == [0, 0, 5, 6, 0, 0]
    assert not np.any([it[::2] for it in columns])
    with pytest.raises(IndexError):
        module.store_step(3, columns[0], values[0])
    with pytest.raises(ValueError, match="shape"):
        module.store_step(0, columns[0], np.zeros(3, np.float32))


def dummy_of(results, keys=(None,)):
    env = SimpleNamespace(step=lambda action: results, reset=lambda: (results[0], {"new": 1}))
    return SimpleNamespace(
        envs=[env],
        actions=np.zeros(1),
        buf_obs=OrderedDict({key: np.zeros((1, 2), np.float32) for key in keys}),
        buf_rews=np.zeros(1, np.float32),
        buf_dones=np.zeros(1, bool),
        buf_infos=[{}],
        reset_infos=[{}],
    )


PAIR = np.array([1, 2], np.float32)


@pytest.mark.parametrize(
    "results",
    [
        (PAIR, 1.5, False, False, {}),
        [[1, 2], 3, np.True_, 0, {"a": {"b": PAIR}, "c": [1], "d": np.float32(2), "e": "text"}],
        (np.arange(4.0)[::2], np.float32(2), False, np.True_, {}),
        (7, 1e300, True, True, {}),
        ({"a": PAIR, "b": [3, 4]}, np.float64(2), 0, 1, {}),
        (PAIR[:, None], 0.0, False, False, {}),
        (PAIR, "text", False, False, {}),
        (PAIR, 0.0, PAIR, False, {}),
        (PAIR, 0.0, False, False, None),
        (PAIR, 0.0, False, {}),
    ],
)
def test_stepping_each_environment_agrees(results):
    def outcome(module):
        dummy = dummy_of(copy.deepcopy(results), "ab" if isinstance(results[0], dict) else [None])
        try:
            returned = module.step_each(dummy, steps.copy_of)
        except (TypeError, ValueError) as error:
            return repr(error)
        assert returned[3][0] is not dummy.buf_infos[0]
        assert not np.shares_memory(returned[1], dummy.buf_rews)
        return repr([returned, dummy.buf_obs, dummy.buf_infos, dummy.reset_infos])

    assert outcome(kernels) == outcome(steps)


def test_stepping_leaks_no_reference():
    results = PAIR.copy(), 1.5, True, False, {"value": PAIR.copy()}
    dummy = dummy_of(results)

    def counts():
        for _ in range(50):
            kernels.step_each(dummy, steps.copy_of)
        return [sys.getrefcount(it) for it in (results, *results[::4], *vars(dummy).values())]

    assert counts() == counts()


@pytest.mark.parametrize("module", [watch, kernels], ids=["twin", "fastest"])
def test_a_watch_sees_a_value_that_is_replaced_added_or_removed(module):
    kind, namespace = type("Kind", (), {"a": PAIR}), {"a": PAIR, "b": 1}
    watched = [kind, namespace], [tuple(vars(kind).values()), (PAIR, ...)]
    namespace["b"] = 2
    assert module.still_hold(*watched)
    for other in {"a": PAIR.copy(), "b": 1}, {"a": PAIR}, namespace | {"c": 3}:
        assert not module.still_hold([kind, other], watched[1])
    kind.a = None
    assert not module.still_hold(*watched)


MISFITS = {
    "type": lambda it, x: kernels.forward(it, x.astype(np.float16)),
    "gaps": lambda it, x: kernels.forward(it, np.repeat(x, 2, 1)[:, ::2]),
    "inputs": lambda it, x: kernels.forward(it, x[:, 1:].copy()),
    "layers": lambda it, x: kernels.forward((it[0][::-1],), x),
    "depth": lambda it, x: kernels.forward((it[0][1:2] * 200,), x[:, :2].copy()),
    "memory": lambda it, x: kernels.forward(it, x, kernels.reserve(it, 1)),
    "gradients": lambda it, x: kernels.backward(it, (x,), kernels.reserve(it, len(x))),
    "edges": lambda it, x: kernels.softmax(x, np.array([0, 9, 3]), None),
    "masks": lambda it, x: kernels.softmax(x, np.array([0, 3]), np.ones(2, bool)),
    "noise": lambda it, x: kernels.gaussian_sample(x, x[:1], x[1:]),
    "targets": lambda it, x: kernels.value_loss(x, x, None, 1),
    "joined": lambda it, x: kernels.joined(x, x[1:]),
    "deviations": lambda it, x: kernels.squashed_sample(x, None, 0, 1, 0),
    "sample": lambda it, x: kernels.squashed_gradients(x, (x, x, x, x), x, 1, 0),
    "rewards": lambda it, x: kernels.q_loss(x, np.zeros(len(x), np.int64), x, PAIR, PAIR),
    "critics": lambda it, x: kernels.critic_loss((PAIR[:, None],), (x,), None, PAIR, PAIR, 1),
    "no critics": lambda it, x: kernels.actor_loss(()),
    "too many critics": lambda it, x: kernels.actor_loss((PAIR[:, None],) * 33),
    "statistics": lambda it, x: kernels.normalized(x, PAIR, PAIR, 0, 1),
}


@pytest.mark.parametrize("name", MISFITS if IN_C else ["inputs", "statistics"])
def test_arrays_that_do_not_fit_are_refused(name):
    chance = np.random.default_rng(0)
    with pytest.raises((TypeError, ValueError)):
        MISFITS[name]((layers(chance, [3, 2, 2], Activation.TANH),), floats(chance, 70, 3))
