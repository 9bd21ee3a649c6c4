"""Estimates training time on 8 to 64 GPUs from counted operations and bytes. It times nothing.

python -m benchmarks.scaling [--config configs/bestrq.py:large] [--teraflops 312] ...
"""

import argparse
import math

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from bestrq_jax.audio.reading import SAMPLE_RATE
from bestrq_jax.data.loader import blank_batch, rows_per_device
from bestrq_jax.data.plan import Bucket
from bestrq_jax.training.config import read_config
from bestrq_jax.training.devices import Devices
from bestrq_jax.training.steps import Steps
from bestrq_jax.training.task_code import task_class

GPUS_A_NODE = 8
# An update reads and writes the parameters, both moments and the gradients.
OPTIMISER_PASSES = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--config", default="configs/bestrq.py", help="FILE[:PRESET,...]")
    add("--utterance", type=float, default=16, help="seconds")
    add("--seconds-per-device", type=float, default=800, help="audio in one call")
    add("--teraflops", type=float, default=312, help="a GPU's peak in bf16")
    add("--use", type=float, nargs="+", default=[0.15, 0.35], help="shares of that peak")
    add("--memory", type=float, default=1500, help="GB/s between a GPU and its memory")
    add("--within-node", type=float, default=200, help="GB/s of a ring inside a node")
    add("--between-nodes", type=float, default=25, help="GB/s of a ring over several nodes")
    return parser.parse_args()


def products(jaxpr: Jaxpr) -> int:
    """The operations in matrix products and convolutions. XLA would count a loop's body once."""
    return sum(map(_operations, jaxpr.eqns))


def _operations(equation: JaxprEqn) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
    elif name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        depth = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        depth //= math.prod(params["lhs_dilation"])
    else:
        inner = [products(jaxpr) for jaxpr in jaxprs_in_params(params)]
        return max(inner) if name == "cond" else sum(inner) * params.get("length", 1)
    return 2 * equation.outvars[0].aval.size * depth


def count_operations(steps: Steps, samples: int) -> int:
    """Of one utterance, from its audio to its gradients."""
    batch = blank_batch(steps.task, samples, steps.devices.count)
    gradients, scale = steps.zero_gradients.eval_shape(), steps.abstract_state["loss_scale"]
    where = np.zeros(4, np.uint32)
    traced = steps.accumulate.trace(steps.abstract_weights, gradients, batch, scale, where)
    return products(traced.jaxpr.jaxpr)


def main() -> None:
    args = parse_arguments()
    config = read_config(args.config).config
    train = config.train
    steps = Steps(task_class(config.task, trust_code=True)(config), config, Devices())
    samples = round(args.utterance * SAMPLE_RATE)
    bucket = Bucket(samples, round(train.seconds_per_update / args.utterance))
    operations = count_operations(steps, samples)
    size = sum(4 * steps.skeleton.shapes[name].size for name in steps.skeleton.trained)
    print(
        f"Counted: {operations / args.utterance / 1e9:.1f} GFLOP a second of audio,"
        f" {operations * bucket.rows / 1e12:.0f} TFLOP an update,"
        f" {size / 1e6:,.0f} MB of gradients.\n"
    )
    print("| GPUs | Rows on each | Exchange, ms | Update, ms | Hours | Speed-up over 8 |")
    print("|---|---|---|---|---|---|")
    on_one_node = None
    for gpus in (8, 16, 32, 64):
        rows = rows_per_device(bucket, args.seconds_per_device, gpus)
        calls = math.ceil(bucket.rows / (rows * gpus))
        compute = calls * rows * operations / (args.teraflops * 1e12 * np.array(args.use))
        # A ring reduces in two rounds. With sharding, each call gathers and then scatters.
        rounds = 2 * (calls if train.shard else 1)
        link = args.within_node if gpus <= GPUS_A_NODE else args.between_nodes
        exchange = rounds * size * (gpus - 1) / gpus / (link * 1e9)
        optimiser = OPTIMISER_PASSES * size / (gpus if train.shard else 1) / (args.memory * 1e9)
        update = compute + exchange + optimiser
        on_one_node = update if on_one_node is None else on_one_node
        cells = [gpus, calls * rows, f"{1000 * exchange:.0f}", _span(1000 * update, 0)]
        cells += [_span(update * train.steps / 3600, 0), _span(on_one_node / update, 1)]
        print(f"| {' | '.join(map(str, cells))} |")


def _span(values: np.ndarray, digits: int) -> str:
    return " to ".join(dict.fromkeys(f"{value:,.{digits}f}" for value in sorted(values)))


if __name__ == "__main__":
    main()
