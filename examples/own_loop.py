"""A training loop of your own. This one keeps a moving average of the weights, and scores it at the end.

python examples/own_loop.py
"""

import optax

import octavo

experiment = octavo.Experiment(octavo.load_config("mlp", {"steps": 1000}))
state = experiment.initial_state()
average = optax.tree.scale(1.0, state.variables)  # A copy, since each step uses up the state's memory.

for batch in experiment.batches():
    state, metrics = experiment.step(state, batch)
    average = optax.incremental_update(state.variables, average, 0.02)
    if state.step % 200 == 0:
        print(f"step {state.step}: loss {metrics['train/loss']:.3f}")

print("last weights:", experiment.evaluate(state.variables))
print("their average:", experiment.evaluate(average))
print(experiment.model(average).sample("ma", temperature=0.8).samples[0].text)
