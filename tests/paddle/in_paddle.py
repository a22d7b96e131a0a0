"""Paddle's halves of the runs that change their framework."""

from pyshard.paddle import load_training_state, save_training_state
from tests.paddle import runs


def begin_and_resume(folder):
    results = {}
    for kind in runs.OPTIONS:
        state = runs.head_alone(kind)
        runs.train(state, range(5))
        save_training_state(folder / f"paddle-{kind}", state | {"step": 5})

        state = runs.head_alone(kind, seed=1)
        step = load_training_state(folder / f"torch-{kind}", state)["step"]
        results[kind] = runs.train(state, range(step, 10)), state["head"].weight.numpy()
    return results
