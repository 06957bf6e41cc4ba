"""`mesh` with a hundred nodes. With every second seed, a fifth of them keep little."""

from simulation import mesh


def run(seed):
    happened = mesh.run(seed, size=100, forgetful=20 * (seed % 2))
    assert happened["acknowledged"] > 50 and happened["events delivered"] > 10_000
    assert happened["packs"] > 50
    assert seed % 2 or not happened["events that filled a hole"]
    return happened
