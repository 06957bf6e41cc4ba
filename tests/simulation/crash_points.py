"""One short run of `one_node`, crashed at each step on its disk, and again during recovery."""

from collections import Counter

from simulation import one_node

CRASHES = "self", "all", "power"
HISTORY_STEPS = {
    *("create pack.tmp", "write pack.tmp", "sync pack.tmp", "rename pack.tmp"),
    *("remove seg", "remove pack", "create keys", "write keys"),
    *("write state", "sync state", "write state.copy", "sync state.copy"),
    *("rename state.tmp", "rename state.copy.tmp"),
}
_SEEDS_TRIED = 200


def run(seed, kinds_at=lambda step: CRASHES):
    """Returns what happened in the runs with one crash, by kind."""
    (seed, calm), crashed = short_run_with_every_step(seed * _SEEDS_TRIED), Counter()
    for step in range(1, calm["disk steps"] + 1):
        for kind in kinds_at(step):
            later = 1 + (step + CRASHES.index(kind)) % 5
            try:
                crashed += one_node.run(seed, {step: kind})
                one_node.run(seed, {step: kind, step + later: "power"})
            except AssertionError as error:
                error.add_note(f"Seed {seed} of one_node, with a crash of {kind} at step {step}.")
                raise
    kinds = len(kinds_at(1))
    assert all(crashed[f"crash before {step}"] == kinds * calm[step] for step in HISTORY_STEPS)
    return crashed


def short_run_with_every_step(first):
    """Its seed, and what happens in it with no crash."""
    for seed in range(first, first + 5 * _SEEDS_TRIED):
        calm = one_node.run(seed, crashes={})
        has_merged, has_rewritten_state = calm["remove pack"] >= 2, calm["rename state.tmp"] >= 2
        has_all = calm.keys() >= {"revoked", *HISTORY_STEPS} and has_merged and has_rewritten_state
        if has_all and calm["disk steps"] < 150:
            return seed, calm
    raise AssertionError("no run revoked a group, merged packs and rewrote the state log")
