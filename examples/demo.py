"""Fit DMD and a subspace model to a simulated plant, score both, and draw their forecasts."""

import matplotlib.pyplot as plt

import jaxsysid as sid

plant = sid.datasets.random_system(order=4, outputs=2, inputs=1, noise=0.3, dt=0.1)
train, test = sid.datasets.sample(plant, 3000).split(2 / 3)

models = {
    "ridge DMD": sid.sweep_dmd(train, delays=4).model,
    "subspace": sid.fit_subspace(train, order=4, horizon=10).model,
}

steps = 60
figure, axes = plt.subplots(2, 2, figsize=(10, 5), sharex=True, sharey="row", layout="constrained")
print("Percent of each test output that a simulation from the inputs explains:")
print(f"  {'true plant':<10} {sid.score(plant, test).round(1)}")
for column, (name, model) in zip(axes.T, models.items(), strict=True):
    print(f"  {name:<10} {sid.score(model, test).round(1)}")
    ahead = sid.forecast(model, train, steps, u=test.u)
    sid.plot.forecast(ahead, test, ax=column)
    column[0].set_title(name)
figure.savefig("demo.png", dpi=120)
print("Wrote demo.png")
